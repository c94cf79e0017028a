from tests.tools.reference import PAGE, render

PAGE.write_text(render(), encoding="utf-8")
