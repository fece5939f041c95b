"""The vocabulary of failure, which a tool's error and an honest answer have in common."""

from llmguard._utils.strings import compile_lazily

# Negation is a closed class of words, so it does not depend on the writer's style or on the domain.
negation = compile_lazily(
    r"\b(?:not|no(?! (?:worries|problem))|never|none|nothing|nobody|neither|nor|cannot|nicht|niet|ikke|pas|não)\b"
    r"|n't\b|未|没"
)
obstacle = compile_lazily(
    r"""(?x)\b(?:
    # Negative affixes.
      (?:un|in|im|non-?)[a-z]*[ai]ble | non-[a-z]+ | mis(?:match|sing|calc|config|spel|took|take)\w*
    | un(?!lock|block|subscrib|install|assign|link|pin|mut|limit|change|archiv|follow|do|us|it|if|der)[a-z]{3,}ed
    | in(?:valid|sufficient|correct|complete|active) | un(?:successful|known|healthy|paid|responsive) | illegal | wrong
    # Failures and refusals.
    | fail\w* | \w*(?:error|exception)s? | fault | crash\w* | abort\w* | interrupt\w* | corrupt\w* | broken | jammed
    | stuck | den(?:y|ied|ies) | declin\w+ | reject\w* | refus\w+ | prohibit\w* | forbid\w* | prevent\w* | disallow\w*
    | turned\ (?:\w+\ ){0,2}down
    | restrict\w+ | violat\w+ | conflict\w* | duplicate | lack\w* | bounced | timed?\ ?out | null\ pointer
    | (?<![$\#.,-])50[0234](?=\ [a-z]+\ )
    # A resource that is absent, used up or out of range.
    | off-?line | outage | maintenance | expired | lapsed | stale | exceed\w* | exhausted | depleted | overdue
    | (?:sold|ran|run|is|are|'re)\ out\b(?!\ for) | out\ of | fully\ booked | at\ capacity | too\ (?!\w+ly)[a-z]{3,}
    | (?:limit|quota|maximum|threshold|capacity)\b.{0,40}\b(?:reached|hit) | (?:reached|hit|over|above)\b.{0,30}\blimit
    | (?:above|below|outside|beyond|past)\ (?:\S+\ ){0,3}(?:threshold|minimum|maximum|window|range|deadline|cutoff)
    | (?:is|are|was|were|been|currently|temporarily)
      \ (?:down|closed|full|busy|locked|blocked|frozen|disabled|deactivated|suspended|paused|revoked|taken(?!\ care))
    # An unmet precondition.
    | must | requir(?:es|ed) | already
    )\b"""
)
