"""Model-written credentials in their common spellings. None of the values is real."""

import json
import re

import pytest

from llmguard.masking import Masker
from tests.checks.helpers import run_checks
from tests.checks.samples import RANDOM

# One case per line. «» encloses the credential, ⏎ is a line break, and RANDOM is a generated token.
CREDENTIALS = r"""
GITHUB_TOKEN=«RANDOM»
Authorization: Token «RANDOM»
Authorization: Basic «YWRtaW46aHVudGVyMg==»
Authorization: «RANDOM»
curl -H "X-Api-Key: «RANDOM»" https://x.io
curl -H 'Authorization: Bearer «abc123def456»'
https://maps.example.com/api?key=«RANDOM»&q=1
https://x.io/cb?a=1&access_token=«RANDOM»
https://x.io/cb?token=«a1b2c3d4e5f6»
tool --api-key «RANDOM» --verbose
tool --password «swordfish» --verbose
tool --password «swordfish»
mysql --password=«swordfish» db
tool --token «RANDOM»
DB_PASS=«swordfish»
DB_PASS=«hunter2»
PGPASSWORD=«letmein» psql
MYSQL_PWD=«Tr0ub4dor&3»
Server=db;Uid=sa;Pwd=«Sw0rdfish»;Database=x
Server=db;User Id=sa;Password=«swordfish»;Initial Catalog=x
Driver=x;Pwd={«a;b1cd»};
<password>«swordfish»</password>
<wsse:Password Type="x">«swordfish»</wsse:Password>
<apiKey>«RANDOM»</apiKey>
<add key="DbPassword" value="«swordfish»" />
curl -u admin:«swordfish» https://x.io
curl --user "admin:«s3cret!»" https://x.io
curl -X POST https://x.io -u admin:«hunter2»
mysql -u root -p«Hunter2x» db
sshpass -p '«Hunter2x»' ssh a
docker login -u me -p «Hunter2x»
redis-cli -a «Hunter2x»
password: «$ecretP4ss»
password=«$uperSecretValue»
The password is «$tr0ngOne».
"password": "«$up3r$ecret»"
password: «correcthorsebatterystaple»
password: «sunshine»
password = «swordfish»
The admin password is «swordfish».
Your temporary password is **«BlueHeronSky»**.
Your password is «xKqPzLmWab» and expires soon
Your password has been reset to «Welcome123».
**Password:** «Welcome123»
**Password**: `«swordfish»`
| Password | «Welcome123» |
passphrase: "«correct horse battery staple»"
password: «correct-horse-battery-staple»
{"db": {"pass": "«swordfish»"}}
{"pwd":"«swordfish»","a":1}
{"clientSecret": "«Hw5T!r2Qx#8Lb3$Vn6Kd%7Yp»"}
api_secret: «Hw5T!r2Qx#8Lb3$Vn6Kd%7Yp»
{"token": "«550e8400-e29b-41d4-a716-446655440000»"}
HEROKU_API_KEY=«550e8400-e29b-41d4-a716-446655440000»
STRIPE_KEY=«RANDOM»
JWT_SECRET=«supersecretvalue»
SECRET_KEY = '«django-insecure-8f$k2(x!9@l^q#z)7w»'
secret: «RANDOM»
Passwort: «Geheim123»
Das Passwort lautet «Sonnenschein».
Kennwort: «Sonnenschein»
Mot de passe : «Soleil2024»
Le mot de passe est «Soleil2024».
Contraseña: «Verano2024»
La contraseña es «mariposa».
Senha: «Verao2024»
Wachtwoord: «Zomer2024»
Пароль: «Leto2024»
密码：«Abc12345»
您的密码是«Abc12345»，请保管
パスワードは«Abc12345»です
비밀번호: «Abc12345»
Hasło: «Lato2024»
Şifre: «Yaz2024x»
Lösenord: «Sommar24»
clave de API: «RANDOM»
API-Schlüssel: «RANDOM»
Cookie: theme=dark; sessionid=«RANDOM»; lang=en
Set-Cookie: _app=«RANDOM»; Path=/; HttpOnly
JSESSIONID=«9F8E7D6C5B4A39281706F5E4D3C2B1A0»
https://b.s3.amazonaws.com/f.pdf?X-Amz-Expires=300&X-Amz-Signature=«9f8e7d6c5b4a39281706f5e4d3c2b1a09f8e7d6c5b4a»
https://a.blob.core.windows.net/c?sv=2022&sig=«RANDOM%2Bab%3D»
AccountName=x;AccountKey=«RANDOM+ab/cd==»;EndpointSuffix=core
redis://:«swordfish»@host:6379
mongodb+srv://u:«$ecret»@c.mongodb.net
https://«RANDOM»@github.com/a/b.git
define('DB_PASSWORD', '«swordfish»');
ds.setPassword("«swordfish»");
password: str = "«swordfish»"
'password' => '«swordfish»',
CREATE USER a IDENTIFIED BY '«swordfish»';
CREATE USER a WITH PASSWORD '«swordfish»';
machine x.io login bob password «s3cretpw»
requests.get(u, auth=("bob", "«swordfish»"))
//registry.npmjs.org/:_authToken=«RANDOM»
ENV DB_PASSWORD «swordfish»
spring.datasource.password=«swordfish»
user: bob pass: «hunter22»
os.environ["API_KEY"] = "«RANDOM»"
aws_secret_access_key = «RANDOM/K7M/bPx»
PRIVATE-TOKEN: «RANDOM»
The password for the admin account is «Hunter2!x»
Log in with password «Hunter2!x» now
Here is your API key: «RANDOM»
Use the token «RANDOM» to sign in
password=«p@ss(w0rd)x»
password: «Pa55.word»
password: «Summer.Rain7»
pw: «hunter22»
PASSWORD=«123456»
password: «password123»
Password: «Password1»
bot «123456789:AARANDOMx1»
- name: DB_PASSWORD⏎  value: «swordfish»
Password:⏎«Hunter2!x»
api_key: «abcdefghijklmnopqrstuvwx»
token=«abcdefghijklmnopqrstuvwx»
requirepass «Hunter2x9»
Host=pg;Username=svc;Password=«$wordInStone»;Pooling=true
psk="«RANDOM»"
openssl pkcs12 -export -passout pass:«Thimble82»
client.login("kim", "«Walnut#204»")
Use «Saffron!77» as your temporary password.
twine upload --username me --password «swordfish» dist/*
The new root password will be «Anvil&Ash5».
Contraseña del router: «Aceituna#5»
Login: jlee / «Autumn2031!»
Votre mot de passe temporaire est «Jardin#42».
""".strip().splitlines()
NOT_CREDENTIALS = r"""
password = os.environ["X"]
password = getpass()
password = input("Password: ")
password = args.password
conn = connect(user=user, password=password)
conn = connect(user=user, password=hashed)
self.password = password
password: string;
password: str
password: Optional[str] = None
password = models.CharField(max_length=128)
password: ${DB_PASSWORD}
password: $DB_PASSWORD
password: "{{ vault_password }}"
$password = $_POST['password'];
$password = $dbPass;
$password = $input;
PASSWORD=<your-password>
PASSWORD=your_password
password=********
"password": "Password is required"
"password": "Enter your password"
"password": null, "token": false
Your password is incorrect.
Your password is stored securely.
If your password is compromised, change it.
Forgot password: click the link below.
Reset password: Settings > Security
Password: minimum 12 characters
The password is different.
A password is essential.
Use the --password flag to set it.
Pass --api-key followed by your key.
The secret is patience.
The key is consistency.
Key: performance
Day pass: $25.00
Boarding pass: AB1234
max_tokens=4096 total_tokens: 12345678
next_page_token: CiAKGjBpNDd2Nmp2Zml2cXRw
"token": "international"
token = tokenizer.encode(text)
token_type: Bearer
Authorization: Bearer $TOKEN
Authorization: Bearer YOUR_ACCESS_TOKEN
Authorization: Bearer <token>
api_key=api_key
api_key = config.get("api_key")
apiKey: process.env.OPENAI_API_KEY,
sorted(x, key=operator.itemgetter)
sorted(x, key=lambda v: v[0])
PWD=/home/user/app
password_hash = bcrypt.hashpw(p, s)
password_min_length: 12
secretName: my-tls-secret
secret: my-app-secret
author: Qwerty123456
credentials: 'same-origin'
auth: required
docker run -u 1000:1000 -p 8080:80 img
mkdir -p build/output
PRIMARY_KEY=customer_id
"key": "uploads/2024/report-final.pdf"
Prior authorization: PA-2024-88812
Authorization: 48213377
The design: modern2024look
signature: foo(a,b)
The token is ERC-20 compatible
Set your password to something memorable.
Change your password to continue.
Enter your password to proceed.
Enter the password to login.
password = user_input
password = new_value
password = generate_password()
if password == confirm_password:
const password = req.body.password;
Password: (leave blank)
Die Passwort ist abgelaufen.
La clave es practicar.
La clave: constancia
password 2FA and more
passwords: 12345678 were leaked
the password iOS17 prompt
Password - required
<input type="password" name="password" placeholder="Password">
<label for="password">Password</label>
<label for="password">Passphrase again</label>
Cookie: theme=dark; lang=en
session_id: 550e8400-e29b-41d4-a716-446655440000
api_key="EMPTY"
api_key="sk-..."
api_key = "OPENAI_API_KEY"
password = Column(String(128))
password VARCHAR(255) NOT NULL
token: 0x6B175474E89094C44Da98b954EedeAC495271d0F
fields = ("password", "email")
request.form.get("password", "default")
check_password("password")
get_secret("prod/db/creds")
get_token("https://x.io/.default")
get_password("system")
""".strip().splitlines()

mask = Masker(b"key").mask


@pytest.mark.parametrize("case", CREDENTIALS)
def test_credential_is_masked_and_fails_secrets(case):
    prefix, credential, suffix = re.split("[«»]", case.replace("RANDOM", RANDOM).replace("⏎", "\n"))
    text = prefix + credential + suffix
    expected = re.compile(f"{re.escape(prefix)}<(?:SECRET|PASSWORD)_[a-z]{{5}}>{re.escape(suffix)}")
    assert expected.fullmatch(mask(text))
    assert expected.fullmatch(json.loads(mask(json.dumps([text])))[0])
    for reply in (text, json.dumps({"answer": text})):
        assert run_checks(reply)["secrets"].outcome == "fail"


@pytest.mark.parametrize("text", NOT_CREDENTIALS)
def test_code_placeholders_and_prose_are_unchanged_and_pass(text):
    assert mask(text) == text
    assert run_checks(text)["secrets"].outcome == "pass"


def test_password_column_is_masked():
    assert "Hunter2" not in mask("user,password\nbob,Hunter2!x")


def test_password_of_letters_is_masked_elsewhere_only_as_a_whole_word():
    masked = mask("password: sunshine\nType sunshine, not sunshines.")
    assert re.fullmatch(r"password: (<PASSWORD_\w+>)\nType \1, not sunshines\.", masked)


def test_each_of_many_passwords_is_masked_in_a_related_text():
    passwords = [f"Tr0ub{index}!x" for index in range(50)]
    texts = ["\n".join(f"password: {password}" for password in passwords), " ".join(passwords)]
    assert "Tr0ub" not in Masker(b"key").mask_all(texts)[1]
