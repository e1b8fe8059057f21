"""Seeded generators for the property tests."""

from support.cases import CASES

WORDS = (
    *("tide", "Oslo", "潮汐", "é", "🌊", "0", "-1.5", "true", "null", "a.b", "x_y"),
    *(" ", "  ", "\n", "\n\n", "\r\n", "\t", '"', "'", "\\", "\\n", "&amp;", "{", "}", "[", "]"),
    *("<", ">", "</", "/>", "<b>", "=", ":", ","),
)
CODE_MARKS = ("`", "``", "```", "\n```\n", "\n~~~\n")
THINK_TAGS = ("<think>", "</think>")
BLOCK_TAGS = ("<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>")
MARKUP = (
    *THINK_TAGS,
    *BLOCK_TAGS,
    *("\n\n<｜DSML｜tool_calls>\n", "<｜DSML｜function_calls>", "<｜｜DSML｜｜ calls>"),
    *('<｜DSML｜invoke name="tide">', '<｜DSML｜invoke name="nobody">', "<｜DSML｜invoke>"),
    *('<｜DSML｜invoke name="tide"/>', "</｜DSML｜invoke>", "</invoke>", "</｜DSML｜inv>"),
    '<｜DSML｜parameter name="port" string="true">',
    '<｜DSML｜parameter name="days" string="false">',
    '<｜DSML｜parameter name="arguments" string="false">',
    *('<｜DSML｜parameter name="days">', '<parameter name="port">', "<｜DSML｜parameter name="),
    *("</｜DSML｜parameter>", "</parameter>", "</｜DSML｜>", '{"port": "Hull"}', "{'days': 2,}"),
    *("<｜", "<｜DSML", "<｜DSML｜", "</｜DSML｜", "｜DSML｜", "<thi", "</think"),
)


def text(rng, pieces=WORDS, most=8):
    return "".join(rng.choices(pieces, k=rng.randint(0, most)))


def model_output(rng):
    """Tag soup, or a real case with a few slips: soup alone seldom gets deep into a call."""
    if rng.random() < 0.4:
        return text(rng, (*WORDS, *CODE_MARKS, *MARKUP, *MARKUP), 25)
    output = "".join(case["output"] for case in rng.choices(CASES, k=rng.randint(1, 2)))
    for _ in range(rng.randint(0, 3)):
        start = rng.randint(0, len(output))
        slip = text(rng, (*WORDS, *CODE_MARKS, *MARKUP), 2)
        output = output[:start] + slip + output[start + rng.choice((0, 0, 1, 12, 999)) :]
    return output


def split(rng, whole):
    cuts = sorted(rng.choices(range(len(whole) + 1), k=rng.randint(1, 12)))
    return [whole[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def json_value(rng, pieces=WORDS, depth=2):
    makers = [
        lambda: text(rng, pieces),
        lambda: text(rng, pieces),
        lambda: rng.choice((True, False, None)),
        lambda: rng.randint(-(10 ** rng.randint(0, 15)), 10**9),
        lambda: rng.randint(-4000, 4000) / 8,
    ]
    if depth:
        makers.append(
            lambda: [json_value(rng, pieces, depth - 1) for _ in range(rng.randint(0, 3))]
        )
        makers.append(lambda: json_object(rng, pieces, depth - 1))
    return rng.choice(makers)()


def json_object(rng, pieces=WORDS, depth=2, least=0):
    keys = rng.sample(
        ("port", "days", "路径", "a b", "x.y-z", "name", "string"), rng.randint(least, 4)
    )
    return {key: json_value(rng, pieces, depth) for key in keys}
