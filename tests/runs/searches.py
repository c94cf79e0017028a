from openagents import registry


class Searches(registry.get("session_store", "in_memory").target):
    """Notes each read that has to look through a whole journal."""

    def __init__(self):
        super().__init__()
        self.searched = []

    def read(self, session_id, *, turns=None, kind=None, run_id=None):
        if turns is None and run_id is None:
            self.searched.append((session_id, kind))
        return super().read(session_id, turns=turns, kind=kind, run_id=run_id)
