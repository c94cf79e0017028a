"""Twenty bugs, as edits to the sound patterns beside this file.

They were chosen by a model that had not read the kit, so that they measure it. Do not fit them to it.
"""

# (pattern, bug): (the sound text, what replaces it)
BUGS = {
    ("rewoo", "assumes that there is a plan"): ("if reply.output is None:", "if False:"),
    ("rewoo", "trusts the plan's tool names"): ("if step.tool not in context.tools:", "if False:"),
    ("rewoo", "trusts references to evidence"): ("evidence.get(int(found[1]), found[0])", "evidence[int(found[1])]"),
    ("rewoo", "assumes that a tool succeeds"): (
        'result["error"] or str(result["result"])',
        'result["result"].strip()',
    ),
    ("rewoo", "retries a call of unknown outcome"): (
        "        result = yield ToolCall(step.tool, {parameter: text})\n",
        "        result = yield ToolCall(step.tool, {parameter: text})\n"
        '        if result["error"]:\n'
        "            result = yield ToolCall(step.tool, {parameter: text})\n",
    ),
    ("code_act", "assumes that the code parses"): ("(SyntaxError, ValueError, TypeError)", "(ValueError, TypeError)"),
    ("code_act", "assumes that calls are of plain names"): (" and isinstance(node.func, ast.Name)", ""),
    ("code_act", "joins results that are not text"): ('str(result["result"])', 'result["result"]'),
    ("code_act", "assumes that a block has a call"): ('"\\n".join(printed)', "printed[-1]"),
    ("code_act", "gives no answer when attempts run out"): ('    yield Final("I ran out of attempts.")\n', ""),
    ("voting", "assumes that every voter answers"): ("        if found:\n", "        if True:\n"),
    ("voting", "assumes that somebody answers"): ("if not votes:", "if False:"),
    ("voting", "breaks ties at random"): ("min(leaders)", "random.choice(leaders)"),
    ("voting", "assumes a runner-up"): (
        "winner = min(leaders)",
        "winner = ranked[0][0] if ranked[0][1] > ranked[1][1] else min(leaders)",
    ),
    ("voting", "takes the rarest answer"): ("count == ranked[0][1]", "count == ranked[-1][1]"),
    ("tree_search", "reads the clock"): ('await context.once("started", time.time)', "time.time()"),
    ("tree_search", "assumes that the beam is not empty"): ("if not scored:", "if False:"),
    ("tree_search", "reads a decimal score as an integer"): ("float(found[1])", "int(found[1])"),
    ("tree_search", "ranks missing scores"): ("if found else 0.0", "if found else None"),
    ("tree_search", "keeps the beam between runs"): (
        "    beam = [[]]\n",
        '    beam = globals().setdefault("BEAM", [[]])\n    beam[0].append(context.input_text)\n',
    ),
}
