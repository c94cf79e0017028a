"""Tools that read and change the files in one folder."""

import mimetypes
import os
import re
import secrets
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

import anyio
from pydantic import Field

from openagents import Attachment, ConfigError, Host, ToolError, tool
from openagents.builtins.tools.confined import confined
from openagents.builtins.tools.documents import document_format, read_document
from openagents.builtins.tools.fence import DENY, Fence, is_content, stop_if_cancelled
from openagents.builtins.tools.ignoring import Ignored
from openagents.builtins.tools.own_code import OwnCode
from openagents.builtins.tools.paging import IMAGE_TYPES, Offset, page

MAX_ENTRIES = 1000
"""Entries that `list_files` gives."""
MAX_MATCHES = 100
"""Matches that `grep_files` gives."""

RelativePath = Annotated[str, Field(max_length=4096, description="A path relative to the root folder.")]
Glob = Annotated[str, Field(max_length=1000, description='Only paths like this, such as "*.md" or "src/**/*.py".')]

# Sibling calls run at once, and two edits of one file must both land.
_changing = threading.Lock()


class FileTool:
    def __init__(
        self,
        host: Host,
        root: Path = Path("."),
        deny: tuple[str, ...] = DENY,
        max_bytes: Annotated[int, Field(gt=0)] = 10_000_000,
    ) -> None:
        """The rules for paths are those of `workspace`.

        Args:
            root: The folder that the model may not leave.
            deny: Globs for the names of files and folders to keep from the model. Replaces the default.
            max_bytes: The largest file that is read whole or written.
        """
        if paths := [glob for glob in deny if "/" in glob]:  # it would match nothing, and so hide nothing
            raise ConfigError(f'deny: "{paths[0]}" has a slash. Give names alone, such as "secrets" or "*.pem".')
        self.host, self.root, self.deny, self.max_bytes = host, root, deny, max_bytes

    @contextmanager
    def reaching(self, path: str) -> Iterator[tuple[Fence, Path]]:
        """Resolves `path`, and words a failure without giving away where the root is."""
        fence = Fence(self.root, self.host, self.deny)
        try:
            yield fence, fence.resolve(path)
        except FileNotFoundError as error:
            raise ToolError(f'"{path}" does not exist. Check the name, or list its folder.') from error
        except OSError as error:
            raise ToolError(f'"{path}": {error.strerror}.', outcome="failed") from error

    def read(self, file: Path) -> bytes:
        self.check_size(file.stat().st_size)
        _check_regular(file)
        return file.read_bytes()

    def check_size(self, size: int) -> None:
        if size > self.max_bytes:
            raise ToolError(f"The file is too large: {size:,} bytes, and the limit is {self.max_bytes:,} (max_bytes).")


def _check_regular(file: Path) -> None:
    if not file.is_file():  # opening a pipe or a device could block for ever
        raise ToolError(f'"{file.name}" is {"a folder" if file.is_dir() else "not a regular file"}. Name a file.')


@tool(name="read_file", read_only=True)
class ReadFile(FileTool):
    """Read a text, PDF or DOCX file, whole or some of its lines, or look at an image file."""

    idempotent = True

    def invoke(
        self,
        path: RelativePath,
        start_line: Annotated[int, Field(ge=1)] = 1,
        max_lines: Annotated[int, Field(ge=1)] | None = None,
        offset: Offset = 0,
        encoding: Literal["utf-8", "utf-16", "cp1252", "gb18030", "big5", "shift_jis"] = "utf-8",
        numbered: Annotated[bool, Field(description="Put its number and a tab before each line.")] = False,
    ) -> str | Attachment:
        with self.reaching(path) as (_, file):
            content = self.read(file)
        if (media_type := mimetypes.guess_type(file)[0]) in IMAGE_TYPES:
            return Attachment.from_bytes(content, media_type, file.name)
        text = _text(path, content, encoding)
        lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        if start_line > len(lines):
            raise ToolError(
                f'start_line {start_line} is past the end: "{path}" has {len(lines) - (not lines[-1])} lines.'
            )
        if numbered:
            lines = [f"{number}\t{line}" for number, line in enumerate(lines if lines[-1] else lines[:-1], 1)]
        return page("\n".join(lines[start_line - 1 :][:max_lines]), offset)


def _text(path: str, content: bytes, encoding: str) -> str:
    if format := document_format(path):
        try:
            return read_document(format, content).text
        except ToolError as error:
            raise ToolError(f'Cannot read "{path}". {error}') from error
    not_text = ToolError(f'"{path}" is binary, or not {encoding} text. If it is text, give its encoding.')
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise not_text from error
    if "\0" in text:
        raise not_text
    return text


class ChangingTool(FileTool):
    def __init__(
        self,
        host: Host,
        root: Path,
        deny: tuple[str, ...] = DENY,
        max_bytes: Annotated[int, Field(gt=0)] = 10_000_000,
    ) -> None:
        """The rules for paths are those of `workspace`.

        Args:
            root: The folder in which the model may change files.
            deny: Globs for the names of files and folders to keep from the model. Replaces the default.
            max_bytes: The largest file that is read whole or written.
        """
        super().__init__(host, root, deny, max_bytes)

    @contextmanager
    def changing(self, path: str) -> Iterator[tuple[Fence, Path]]:
        with self.reaching(path) as (fence, file), _changing:
            own_code = OwnCode(fence.root, self.host)
            # A file may be imported by the name of a link to it.
            if own_code.holds(file) or own_code.holds(Path(os.path.normpath(fence.root / path))):
                raise ToolError(
                    f'"{path}" cannot be changed: it is part of the program that runs this agent, '
                    "or would be imported by it. Use another name or folder."
                )
            stop_if_cancelled()
            yield fence, file

    def write(self, file: Path, content: bytes) -> None:
        """Readers see the old content or the new, even after a crash."""
        self.check_size(len(content))
        if existed := os.path.lexists(file):
            _check_regular(file)
            if not os.access(file, os.W_OK):
                raise ToolError(f'"{file.name}" is read-only.')
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f".{secrets.token_hex(8)}.tmp")
        try:
            with draft.open("xb") as output:
                if existed:
                    shutil.copymode(file, draft)
                output.write(content)
                output.flush()
                os.fsync(output.fileno())
            stop_if_cancelled()
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)


@tool(name="write_file", sequential=True)
class WriteFile(ChangingTool):
    """Create a text file, with any missing folders, or replace all that a file holds."""

    def invoke(self, path: RelativePath, content: str) -> str:
        with self.changing(path) as (_, file):
            self.write(file, data := content.encode())
        return f'Wrote {len(data)} bytes to "{path}".'


@tool(name="edit_file", sequential=True)
class EditFile(ChangingTool):
    """Replace an exact piece of text in a file, leaving the rest as it is. Read the file first."""

    def invoke(
        self,
        path: RelativePath,
        old_text: Annotated[str, Field(min_length=1)],
        new_text: str,
        replace_all: bool = False,
    ) -> str:
        """Edit the file.

        Args:
            old_text: The text to replace, with its whitespace and enough around it to occur only once.
            new_text: What to put in its place.
            replace_all: Replace every occurrence.
        """
        with self.changing(path) as (_, file):
            content = self.read(file)
            if b"\0" in content:
                raise ToolError(f'"{path}" is binary or UTF-16, and only UTF-8 text can be edited.')
            old, new = old_text.encode(), new_text.encode()
            # The model is shown "\n" whatever the file has. Its own kind of line end is tried first.
            ends = sorted((b"\r\n", b"\n", b"\r"), key=lambda end: end not in content)
            spellings = ([re.sub(rb"\r?\n", end, text) for text in (old, new)] for end in ends)
            old, new = next((pair for pair in spellings if pair[0] in content), (old, new))
            count = content.count(old)
            if not count:
                raise ToolError(f'old_text was not found in "{path}". Read the file, and copy the text exactly.')
            if count > 1 and not replace_all:
                raise ToolError(f'old_text occurs {count} times in "{path}". Include more text, or set replace_all.')
            self.check_size(len(content) + count * (len(new) - len(old)))
            self.write(file, content.replace(old, new))
        return f'Replaced {count} occurrence{"s" * (count > 1)} in "{path}".'


@tool(name="delete_file", sequential=True)
class DeleteFile(ChangingTool):
    """Delete one file or one empty folder, for good."""

    def invoke(self, path: RelativePath) -> str:
        with self.changing(path) as (fence, file):
            if (fence.root / path).is_symlink():
                (fence.resolve(str(Path(path).parent)) / Path(path).name).unlink()  # the link, not its target
            elif file == fence.root:
                raise ToolError("The root folder cannot be deleted.")
            elif file.is_dir():
                file.rmdir()
            else:
                file.unlink()
        return f'Deleted "{path}".'


class WalkingTool(FileTool):
    def __init__(
        self,
        host: Host,
        root: Path = Path("."),
        deny: tuple[str, ...] = DENY,
        max_bytes: Annotated[int, Field(gt=0)] = 10_000_000,
        gitignore: bool = False,
    ) -> None:
        """The rules for paths are those of `workspace`.

        Args:
            root: The folder that the model may not leave.
            deny: Globs for the names of files and folders to keep from the model. Replaces the default.
            gitignore: Leave what `.gitignore` files name out of a walk through folders.
        """
        super().__init__(host, root, deny, max_bytes)
        self.gitignore = gitignore

    def matching(
        self, fence: Fence, folder: Path, glob: str, recursive: bool = True
    ) -> Iterator[tuple[str, os.DirEntry[str]]]:
        """Entries with their names from the root. A glob with no slash is matched against the last part alone."""
        root_length, folder_length = (len(os.path.join(each, "")) for each in (fence.root, folder))
        globs = {glob.removeprefix("./"), glob.removeprefix("./").replace("**/", "")}
        is_ignored = Ignored(fence.root) if self.gitignore and recursive else lambda _: False
        for entry in fence.walk(folder, lambda inner: recursive and is_content(inner) and not is_ignored(inner)):
            name = entry.path[root_length:].replace(os.sep, "/")
            forms = (name, entry.path[folder_length:]) if "/" in glob else (entry.name,)
            if any(fnmatch(form, each) for form in forms for each in globs) and not is_ignored(entry):
                yield name, entry


@tool(name="list_files", read_only=True)
class ListFiles(WalkingTool):
    """List the files in a folder. The names of folders end in a slash."""

    idempotent = True
    timeout_ms = 30_000

    def invoke(self, path: RelativePath = ".", glob: Glob = "*", recursive: bool = False) -> list[str]:
        with self.reaching(path) as (fence, folder):
            os.scandir(folder).close()  # a walk passes over what it cannot list
            entries = islice(self.matching(fence, folder, glob, recursive or "/" in glob), MAX_ENTRIES + 1)
            names = sorted(name + "/" * entry.is_dir() for name, entry in entries)
        if len(names) > MAX_ENTRIES:
            names[-1] = f"[truncated at {MAX_ENTRIES} entries. Narrow the path or the glob.]"
        return names


@tool(name="grep_files", read_only=True)
class GrepFiles(WalkingTool):
    """Find the lines that match a regular expression, in a file or all through a folder."""

    idempotent = True
    timeout_ms = 5000

    async def invoke(
        self,
        pattern: Annotated[str, Field(min_length=1, max_length=2000, description="A Python regular expression.")],
        path: RelativePath = ".",
        glob: Glob = "*",
        ignore_case: bool = False,
        context_lines: Annotated[int, Field(ge=0, le=20, description="Lines to show on each side of a match.")] = 0,
    ) -> Any:
        files = await anyio.to_thread.run_sync(self._files, path, glob, abandon_on_cancel=True)
        return await confined(
            "grep", pattern=pattern, ignore_case=ignore_case, files=files, limit=MAX_MATCHES, around=context_lines
        )

    def _files(self, path: str, glob: str) -> dict[str, str]:
        with self.reaching(path) as (fence, start):
            if start.is_file():
                return {start.relative_to(fence.root).as_posix(): str(start)}
            os.scandir(start).close()
            return {name: entry.path for name, entry in self.matching(fence, start, glob) if entry.is_file()}
