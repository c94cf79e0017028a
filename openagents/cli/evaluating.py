"""`eval`: runs a config's agents over a file of cases."""

import sys
from argparse import Namespace
from contextlib import AsyncExitStack, redirect_stdout
from pathlib import Path

import anyio

from openagents import ConfigError, Runtime
from openagents.cli.common import load, note, print_json
from openagents.config.source import import_path
from openagents.evals import Report, evaluate
from openagents.evals.files import checked_suffix


def command(args: Namespace) -> int:
    if not 0 <= args.min_pass_rate <= 1:
        raise ConfigError(f"--min-pass-rate is {args.min_pass_rate:g}. Give a share from 0 to 1, such as 0.9.")
    for path in args.save:
        checked_suffix(path)
        if path.expanduser().resolve() == Path(args.cases).expanduser().resolve():
            raise ConfigError(f"--save {path} would overwrite the cases. Give another name.")
    with redirect_stdout(sys.stderr):  # what tools and checks print must not spoil the report
        report = anyio.run(_evaluate, args)
    if args.json:
        comparisons = [report.compare(variant=name) for name in [*report.summary][1:]]
        print_json({"summary": report.summary, "comparisons": comparisons, "rows": report.rows})
        for warning in report.warnings:
            note(f"warning: {warning}")
    else:
        print(report)
    for path in args.save:
        report.save(path)
        note(f"Wrote {path}")
    under = {name: x["pass_rate"] for name, x in report.summary.items() if x["pass_rate"] < args.min_pass_rate}
    for name, rate in under.items():
        note(f'error: the pass rate of "{name}" is {rate:.4g}, under --min-pass-rate {args.min_pass_rate:g}.')
    return 1 if under else 0


async def _evaluate(args: Namespace) -> Report:
    configs = {path: load(path) for path in (*args.baseline, args.config)}
    checks = [import_path(path, configs[args.config].folder) for path in args.check]
    async with AsyncExitStack() as closing:
        variants = {}
        for path, config in configs.items():
            if not args.agent and len(config.agents) > 1:
                ids = ", ".join(agent.id for agent in config.agents)
                raise ConfigError(f"{path} has several agents. Give --agent, once or more, with one of: {ids}.")
            runtime = await closing.enter_async_context(Runtime(config))
            for agent_id in args.agent or [config.agents[0].id]:
                variants[f"{path}:{agent_id}" if len(configs) > 1 else agent_id] = runtime, agent_id
        options = {"repeats": args.repeats, "concurrency": args.concurrency, "store": args.store}
        return await evaluate(variants, args.cases, checks, **options)
