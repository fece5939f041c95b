"""Model-written personal data that is recognized by its context. None of the values is real."""

import json
import re

import pytest

from llmguard.masking import Masker, pseudonymize_identifier
from llmguard.masking.matches import MAX_MATCH_LENGTH, SCAN_CHUNK_LENGTH, SURROGATE
from llmguard.records import Message, Prompt, Transcript
from tests.checks.helpers import assert_check_passes

# «» encloses each part that is replaced by a surrogate.
CASES = {
    "NAME": [
        "Hi «Maria», Ms «Okafor»'s order shipped. Will you call «Okafor»?",
        "Best regards,\n«Chidi» «Nwosu»\nCustomer Support",
        "my name is «john» «smith» and I need help",
        '{"name": "«Sunniva» «Kolstad»", "first_name": "«Hope»", "customerName": "«Will» «Brown»"}',
        "<customer><lastName>«Thistle»</lastName></customer>",
        "id,name,total\n1,«Odile» «Ferrante»,48\n2,«Yara» «Demirel»,12",
        "| id | customer |\n|---|---|\n| 1 | «Wendell» «Achebe» |",
        "Patient: «Achebe», «Wendell»",
        "This is «Wendell» «Achebe» from accounts. I'm «Zorbek». My wife «Grace» called.",
        "Mr. «O'Brien»-«Smith» and Dr. J. van der «Berg»",
        "Sehr geehrter Herr «Müller», mein Name ist «Jörg» «Achterberg».",
        "Hola «José», me llamo «Ana» «García» «López». Меня зовут «Иван» «Петров».",
        "Yesterday «Ingrid» «Solvane» signed it, and «solvane» left.",
        '{"customer": {"name": "«Grace» «Hopper»"}, "items": [{"name": "Blue Widget", "price": 3}]}',
        "Thanks for asking, «Priya».",
        '{"account_holder": "«Rune» «Halvorsen»"}',
        "Nurse «Padilla» will ask «Tom» about it.",
        "Dear «May», it ships on 3 May. May I help?",
        "我叫«张»«伟»，«张»先生您好",
        "«田中»«太郎»と申します。«田中»様、お客様",
        "제 이름은 «김»«민수»입니다.",
    ],
    "ADDRESS": [
        "I live at «742» «evergreen terrace» now",
        "Flat «3», «221B» «Baker Street», London. «Baker St» is near.",
        "«389» «Linden Ave» Ste «5», and «1» «N Milpas St»",
        "«Berliner Straße» «12a»; «Calle Mayor» «5»; «Via Roma» «10»; «Keizersgracht» «123»; «12» «rue de la Paix»",
        '{"address": "«14» «Larch Hill»"}',
        "i moved to «19» «cedar lane», and she lives on «Maple Avenue».",
        "PO Box «1234»",
        "住在北京市朝阳区«建国路88号»，東京都渋谷区«神南1丁目2番3号»。서울시 강남구 «테헤란로 123»",
    ],
    "POSTCODE": ['{"zip": "«94103»"}', "My postcode is «NW1 6XE».", "〒«150-0041»"],
    "DOB": [
        "I was born on «4 March 1985»; the order is from 5 March 2024.",
        '{"dateOfBirth": "«1985-03-04»", "created": "2024-03-05"}',
        "id,dob\n1,«04/03/1985»",
        "Born on Tuesday, «8 January 2002».",
        "Geburtsdatum: «04.03.1985»",
        "生年月日は«1985年3月4日»です",
    ],
    "IP": ["Login from «203.0.113.42» and «2001:db8:85a3::8a2e:370:7334».", "ping «8.8.8.8»", "At «10.0.0.5»:8080"],
    "ID": [
        "Passport number is «AB1234567». NI number «QQ 12 34 56 C», DNI «12345678Z», Aadhaar «2345 6789 0123».",
        '{"passport_no": "«X1234567»"}',
        "The passport number on the booking is «761204558».",
        "driver's license «D123-4567-8901»",
        "It is «123.456.789-09».",
        "身份证号«110101199003078515»。",
    ],
    "EXPIRY": ["The card expires «12/27».", '{"exp_month": "«12»", "exp_year": "«2027»"}', "Valid thru: «01/29»"],
    "CVV": ["CVV is «123», and it costs $123.", '{"cvc": "«4821»"}', "The security code is «907»."],
    "PHONE": ["电话«13812345678»，请拨打«138 1234 5678»联系", "連絡先«03-1234-5678»まで", "전화«01012345678»입니다"],
}
UNCHANGED = [
    "Dear Valued Customer, Hello World! Hi Team, I'm Canadian. This is Python.",
    "Dr Pepper, MS Word, Adobe Acrobat Pro 2.1.0.15, Samsung Galaxy and Dell Inspiron",
    "San Francisco Giants, Victoria Station and George Washington University",
    '{"name": "Wireless Mouse", "price": 123} {"name": "get_weather"} {"name": "Logitech Zorblat", "sku": 1}',
    "first_name: str\nlast_name = models.CharField()",
    '{"product": "Stanley Quencher"} and a Harry Potter Box Set on a 1 TB Portable Drive',
    "Customer: Mark my words\nAgent: May I help?",
    '{"email": null, "items": [{"name": "Aurora Desk Lamp", "price": 39}], "phone": null}',
    "From: New York\nTo: Los Angeles",
    "3 Hard Drive bays; the 2024 Supreme Court term; a 10 minute drive",
    "The offer expires 12/28/2026, and the lease expires in March 2027.",
    "The passport fee is $165, and the passport expires 2027-03-04.",
    "version 1.2.3.4; Chrome/120.0.0.0; 127.0.0.1; 10.0.0.0/8; a[1::2]; 00:1A:2B:3C:4D:5E at 10:30:45",
    "The latencies were 220 480 1300 ms; see https://doi.org/10.1016/j.cell.2031.04.017.",
    "订单号13812345678已发货",
]
# A source, and an answer that gives one of its values in another form.
REFORMATTED = [
    ("Customer: Maria Okafor", "Ms Okafor, or OKAFOR, is Maria."),
    ("hi it's jose garcia", "Hello José García!"),
    ("DOB: 03/04/1985", "She was born on 4 March 1985."),
    ("| Lee | 1985-03-04 |", "Your date of birth is March 4th, 1985."),
    ('{"dob": "1985-03-04"}', "You were born in 1985, and your birthday is March 4."),
    ("389 N Linden Ave Ste 5, Carpinteria, CA 93013-1234", "It is in Suite 5 on Linden Avenue, zip 93013."),
    ('{"location": "1213 State"}', "It is at 1213 State Street."),
    ("Hauptstr. 5", "Hauptstraße 5"),
    ("(415) 555-2671", "Call 555-2671."),
    ("电话13812345678", "Call +86 138 1234 5678."),
    ("passport X1234567", "It is x1234567."),
    ("NI number QQ123456C", "It is QQ 12 34 56 C."),
    ("card expiry 12/27", "It is valid until December 2027."),
    ("IP 2001:db8:0:0:0:0:0:1", "It is 2001:DB8::1."),
    ("姓名：张伟", "张先生您好"),
]

masker = Masker(b"key")


@pytest.mark.parametrize(("kind", "case"), [(kind, case) for kind, cases in CASES.items() for case in cases])
def test_only_the_personal_data_is_masked(kind, case):
    text = re.sub("[«»]", "", case)
    expected = re.sub("«.*?»", f"<{kind}>", case)
    masked = masker.mask(text)
    assert SURROGATE.sub(r"<\1>", masked) == expected
    assert masker.mask(masked) == masked
    assert len(json.loads(masker.mask(json.dumps([text])))) == 1


@pytest.mark.parametrize("text", UNCHANGED)
def test_products_locations_versions_and_ordinary_dates_are_unchanged(text):
    assert masker.mask(text) == text


@pytest.mark.parametrize(("source", "answer"), REFORMATTED)
def test_reformatted_value_has_the_surrogate_of_its_source(source, answer):
    masked_source, masked_answer = masker.mask_all([source, answer])
    assert set() < set(SURROGATE.findall(masked_answer)) <= set(SURROGATE.findall(masked_source))


@pytest.mark.parametrize(
    ("source", "answer"),
    [("Customer: Maria Okafor", "Ms Okoro"), ("DOB: 1985-03-04", "DOB: 1985-03-05"), ("12 Oak Road", "14 Oak Road")],
)
def test_changed_value_has_another_surrogate(source, answer):
    masked_source, masked_answer = masker.mask_all([source, answer])
    assert set(SURROGATE.findall(masked_answer)) - set(SURROGATE.findall(masked_source))


def test_card_with_unlabelled_expiry_and_security_code_is_masked():
    assert SURROGATE.sub(r"\1", masker.mask("4111 1111 1111 1111 12/27 123")) == "CARD EXPIRY CVV"


@pytest.mark.parametrize("offset", [-8, -1, 0, MAX_MATCH_LENGTH - 4])
def test_name_at_a_chunk_boundary_is_masked(offset):
    assert masker.mask("." * (SCAN_CHUNK_LENGTH + offset) + "Maria Okafor").endswith(masker.mask("Maria Okafor"))


@pytest.mark.parametrize("kind", ["NAME", "ADDRESS", "DOB", "IP", "EXPIRY"])
def test_contextual_kinds_do_not_fail_pii(kind):
    assert_check_passes("pii", re.sub("[«»]", "", "\n".join(CASES[kind])))


@pytest.mark.parametrize("identifier", ["Maria Okafor", "203.0.113.42", "auth0|5f7c8ec7c33c6c004bbafe82"])
def test_identifier_with_a_contextual_kind_keeps_its_stored_form(identifier):
    assert pseudonymize_identifier(identifier) == identifier


def test_unlabelled_values_of_a_masked_transcript_are_masked_in_context():
    query = "I'm Zorbek. SSN 536228471, password: Hunter2!x, DOB 1985-03-04, at 12 Oak Road. token=Qm7vT2xLp9Rk4Zs8"
    transcript = masker.mask_transcript(Transcript("Done", Prompt((Message("user", query),))))
    final = "Zorbek: 536228471 (Hunter2!x), 4 March 1985, Oak Rd, Qm7vT2xLp9Rk4Zs8. Order 536228472."
    (masked,) = masker.mask_in_context([final], transcript)
    assert SURROGATE.sub(r"\1", masked) == "NAME: SSN (PASSWORD), DOB, ADDRESS, SECRET. Order 536228472."
    assert set(SURROGATE.findall(masked)) <= set(SURROGATE.findall(transcript.prompt.query))


@pytest.mark.parametrize(
    ("question", "answer", "expected"),
    [
        ("Can you confirm your date of birth?", "Sure, it's 14/08/1983.", "Sure, it's DOB."),
        ("Please give me your full name and date of birth.", "Zorbek Quell, 3 May 1970", "NAME NAME, DOB"),
        ("What is your name?", "Zorbek", "NAME"),
        ("What is your name?", "Why do you need it?", "Why do you need it?"),
        ("What is your full name?", "Not telling you", "Not telling you"),
        ("What is your passport number, please?", "X1234567", "ID"),
        ("What is your password?", "Hunter2!x", "PASSWORD"),
        ("What is your order date?", "14/08/2024", "14/08/2024"),
    ],
)
def test_answer_is_masked_by_the_question_before_it(question, answer, expected):
    assert SURROGATE.sub(r"\1", masker.mask_all([question, answer])[1]) == expected
