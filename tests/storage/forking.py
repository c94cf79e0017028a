# A program, given a store's name and arguments. It forks while a thread writes, and each child uses the store.
FORKS_DURING_RUNS = """
import itertools, os, signal, sys, threading
from openagents import Record, registry

kind, *arguments = sys.argv[1:]
store = registry.get("session_store", kind).target(*arguments)
assert store.acquire("busy", "parent")
done, written = threading.Event(), []

def write():
    for position in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
        store.append("busy", "parent", [Record(position, position, "r", "note", "{}")], False)
        written.append(position)

writer = threading.Thread(target=write, daemon=True)
writer.start()
for number in range(10):
    if not (child := os.fork()):
        signal.alarm(20)
        while not store.acquire(f"child {number}", "child"):
            pass  # a lease is also refused while the parent's writer has the file locked
        store.append(f"child {number}", "child", [Record(0, 0, "r", "note", "{}")], True)
        # A copy in memory is the child's alone. A shared store's lease is still the parent's.
        assert store.acquire("busy", "child") == (kind == "in_memory")
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
assert writer.is_alive()
done.set()
writer.join()
assert [record.position for record in store.read("busy")] == written
assert len(store.sessions()) == (1 if kind == "in_memory" else 11)
"""
