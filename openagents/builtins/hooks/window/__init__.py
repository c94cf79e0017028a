"""The hook between `fallback` and `retry`. It fits a request to one model, and repairs one that is refused.

- `trim`: what is changed in a conversation, for one model. `stored` keeps that in the hook's memo.
- `fitting`: applies the trim by `applying`, and compacts before the window is full, by `planning` or by `choosing`.
- `keeping`: the results that a compaction spares.
- `asking`: lets a compaction function ask about more than fits the window.
- `repair`: changes the trim after a refusal. `guesses` holds the changes that must not be journaled.
"""

from dataclasses import replace
from traceback import clear_frames

from openagents import Context, ProviderError, Reply, Request, Send, hook
from openagents.builtins.hooks.window.fitting import Fitter
from openagents.builtins.hooks.window.guesses import Guesses, Standbys
from openagents.builtins.hooks.window.repair import Repairer


@hook(name="window")
class Window:
    """Keep requests inside the model's window by `runtime.compaction`, and repair refused ones. Every agent has it."""

    def __init__(self) -> None:
        """A sub-agent's conversation, and an ask with its own list of messages, are compacted apart from the session's.
        Such a list is always cleared. Each model has its own cuts, but none is sent what the run's first has dropped.
        A call is never parted from its result. An attachment in the run's own input is never dropped: that run fails.

        A limit that a server states is believed at its second refusal, unless the session has had a larger request
        answered. What is cut for it then stays cut.
        """
        self._standbys: Standbys = {}

    async def around_model(self, request: Request, send: Send, context: Context) -> Reply:
        outcome: Reply | ProviderError | None = None
        if not send.memo and (send.window is None or await _fits_easily(request, send, send.window)):
            try:
                outcome = await send(request)
            except ProviderError as error:
                outcome = error
            else:
                if outcome.finish_reason != "length" and not outcome.fixes:
                    return outcome

        fitter = Fitter(request, send, context)
        repairer = Repairer(fitter, Guesses(fitter, self._standbys))
        if outcome:
            await fitter.measure(request)
        try:
            return await _until_answered(fitter, repairer, outcome or await fitter.attempt())
        except ProviderError as error:
            await repairer.give_up(error)
            raise
        finally:
            del outcome  # an error refers to this frame, so the request would wait for a full garbage collection


async def _fits_easily(request: Request, send: Send, window: int) -> bool:
    """The reply is never left more than half of the window."""
    if send.estimate(replace(request, tools=send.split(request).tools)) > window / 2:
        return False
    sent = await send.preview(request)
    is_unchanged = sent.messages == request.messages and sent.tools == request.tools
    return is_unchanged or send.estimate(sent) <= window / 2


async def _until_answered(fitter: Fitter, repairer: Repairer, outcome: Reply | ProviderError) -> Reply:
    while True:
        if isinstance(outcome, ProviderError):
            if not await repairer.repair(outcome):
                raise outcome
            clear_frames(outcome.__traceback__)  # they hold the refused body, which may have many images
        else:
            await repairer.accept(outcome)
            has_more_room = outcome.finish_reason == "length" and await repairer.repair_cut_reply(outcome)
            if not has_more_room or fitter.send.was_heard:  # what was heard is not said again, but a resume has room
                return outcome
        outcome = await fitter.attempt()
