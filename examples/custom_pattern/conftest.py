import sys
from pathlib import Path

# So that the test finds the pattern under any of pytest's import modes.
sys.path.insert(0, str(Path(__file__).parent))
