"""Recognizers for personal data and secrets, shared by the safety checks and the `Masker` that replaces them.

- `EMAIL`: addresses in Latin, Greek or Cyrillic letters, also with `[at]` and `[dot]`.
- `PHONE`: numbers with a country code, North American layouts, grouped numbers after a trunk `0`, digits after a word
  such as "phone", and mobile numbers in Chinese, Japanese or Korean text.
- `CARD`: 13 to 19 digits with an issuer's prefix and a valid checksum, or after "card". `EXPIRY` and `CVV` follow a
  label or the number.
- `IBAN`: the country's length and a valid checksum.
- `SSN`: US numbers grouped 3-2-4, or nine digits after a label.
- `NAME`: in a field, greeting, signature, introduction or user id, after a title or role, or a listed first name with a
  surname. Public figures are masked too, and so are some brands and places.
- `ADDRESS`, `POSTCODE`: a street with a house number in European and East Asian layouts, units, PO boxes and postcodes.
  The city, region and country remain.
- `DOB`: a date with a label such as "DOB" or "born".
- `IP`: IPv4 and IPv6 addresses, except loopback addresses, netmasks and networks.
- `ID`: labeled passport, national id, tax, driving license, health and bank account numbers, and a few national formats
  without a label.
- `SECRET`, `PASSWORD`: registered secrets and the call's own API key; the key formats of OpenAI, Anthropic, AWS,
  Google, Azure, GitHub, GitLab, Slack, Stripe, Vault and others; JWTs, PEM private keys and chat webhooks; and values
  after a label in configuration, code, prose, an HTTP header, a URL or a command's option. Placeholders such as
  `${DB_PASSWORD}` remain.

A label can be prose, a `key: value` pair, a JSON key, an XML element, a column header or the question in the previous
message. Labels are read in English and, less completely, in the main European and East Asian languages. Values are
found through JSON, URL and HTML escapes, full-width and Arabic digits, unusual spaces and hyphens, and zero-width
characters.

A value that is recognized in one text of a call is masked in all of them, and in its feedback. A name has a surrogate
for each word, and an address for its number, street, unit and postcode. JSON stays valid: a masked number becomes a
string. The word lists derive from SCOWL and Faker, whose licenses are in `llmguard/masking/data`.
"""

from llmguard.masking.masker import Masker, pseudonymize_identifier

__all__ = ["Masker", "pseudonymize_identifier"]
