"""One program, run in a container that nothing has used."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from ._capture import Capture
from ._channel import Channel
from ._connection import Connection, Piece, chunks, expected
from ._errors import DSecError, InvalidArgument
from ._input import as_bytes
from ._native import MAX_FNCALL_DATA_BYTES, MAX_FNCALL_FILES, Chunk, Done, Exit, Part, Request
from ._types import DSecFnCallArgs, FnCallResult, Result


async def run_fncall(channel: Channel, args: DSecFnCallArgs, timeout: float | None) -> FnCallResult:
    if not isinstance(args, DSecFnCallArgs):
        raise InvalidArgument(f"args must be DSecFnCallArgs, not {type(args).__name__}")
    request, inputs = Request.fncall(args, timeout), _inputs(args)

    async def run(connection: Connection) -> FnCallResult:
        answer = _Answer(args)
        with connection.open(request, answer.add, flush=False) as call:
            await call.send_all(_pieces(inputs))
            await call.expect(Done)
        return answer.result()

    result = await channel.repeat(run)
    if result.shared_gpu and result.exit_code != 0:
        # The others may have taken the GPU's memory, or its time.
        return await run_fncall(channel, replace(args, gpu_exclusive=True), timeout)
    return result


def _inputs(args: DSecFnCallArgs) -> list[tuple[Part, bytes]]:
    inputs = []
    if args.stdin is not None:
        inputs.append((Part.stdin(), as_bytes("stdin", args.stdin)))
    if args.files is not None:
        if not isinstance(args.files, Mapping):
            raise InvalidArgument(f"files must be a mapping, not {type(args.files).__name__}")
        if len(args.files) > MAX_FNCALL_FILES:
            raise InvalidArgument(f"files holds more than the limit of {MAX_FNCALL_FILES}")
        for path, data in args.files.items():
            inputs.append((Part.file(path), as_bytes("each of files", data)))
    if sum(len(data) for _, data in inputs) > MAX_FNCALL_DATA_BYTES:
        raise InvalidArgument(
            f"stdin and files are over the limit of {MAX_FNCALL_DATA_BYTES} bytes"
        )
    return inputs


def _pieces(inputs: Iterable[tuple[Part, bytes]]) -> Iterator[Piece]:
    for part, data in inputs:
        yield part
        yield from chunks(data)
    yield None


class _Answer:
    """Gathers the steps and the files, and refuses what was not asked for."""

    def __init__(self, args: DSecFnCallArgs) -> None:
        self._wanted = frozenset(args.fetch_files or ())
        self._output_limit_bytes = args.max_output_bytes
        self._steps: dict[str, Result] = {}
        self._running: tuple[str, Capture] | None = None
        self._files: dict[str, bytearray] = {}
        self._file: bytearray | None = None
        self._fetched_bytes = 0

    def add(self, message: object) -> None:
        if self._running:
            step, capture = self._running
            if isinstance(message, Chunk):
                capture.add(message)
            else:
                self._steps[step] = capture.result(expected(message, Exit))
                self._running = None
        elif self._file is not None and isinstance(message, Chunk):
            self._fetched_bytes += len(message.data)
            if self._fetched_bytes > MAX_FNCALL_DATA_BYTES:
                raise DSecError(f"the node sent over {MAX_FNCALL_DATA_BYTES} bytes of files")
            self._file += message.data
        else:
            self._begin(expected(message, Part))

    def _begin(self, part: Part) -> None:
        if part.kind == "File" and part.path in self._wanted:
            self._file = self._files[part.path] = bytearray()
        elif part.kind in ("Compile", "Run") and not {part.kind, "Run"} & self._steps.keys():
            self._running = part.kind, Capture(self._output_limit_bytes)
        else:
            raise DSecError(f"the node sent a {part.kind} part that was not due")

    def result(self) -> FnCallResult:
        compile, run = self._steps.get("Compile"), self._steps.get("Run")
        last = run or compile
        # A good compile with no run after it would read as a program that passed.
        if (
            not last
            or self._running
            or (not run and (last.status, last.exit_code) == ("exited", 0))
        ):
            raise DSecError("the node ended the call without the program's result")
        files = {path: bytes(data) for path, data in self._files.items()}
        return FnCallResult(**vars(last), compile=compile, run=run, files=files)
