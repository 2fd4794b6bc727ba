"""llama.cpp in float16, through llama-cpp-python's binding of its C interface.

The binding's `Llama` class generates one sequence at a time, and does more for each token.
"""

from typing import Any

import numpy as np

from benchmarks.peers import write_gguf
from benchmarks.peers.converting import converted
from triptych.benchmarking.contest import Contestant, Runner, Seat
from triptych.benchmarking.generating import Generation, Rows


def build(task: Generation, seat: Seat) -> Runner:
    """Greedy search alone. All the sequences go through each step as one batch."""
    import llama_cpp

    context, rows = _context(task, seat), len(task.inputs)
    batch = llama_cpp.llama_batch_init(sum(map(len, task.inputs)), 0, 1)
    shape, end_tokens = (
        (rows, task.model.config.vocab_size("decoder")),
        [*task.settings().eos_token_ids],
    )

    def next_tokens(unread: Rows, starts: list[int]) -> list[int]:
        batch.n_tokens = 0
        for row, (tokens, start) in enumerate(zip(unread, starts, strict=True)):
            for offset, token in enumerate(tokens):
                slot = batch.n_tokens
                batch.token[slot], batch.pos[slot] = token, start + offset
                batch.n_seq_id[slot], batch.seq_id[slot][0] = 1, row
                batch.logits[slot] = offset == len(tokens) - 1
                batch.n_tokens += 1
        if status := llama_cpp.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), shape)
        logits[:, end_tokens] = -np.inf
        return logits.argmax(axis=1).tolist()

    def call() -> Rows:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        steps = [next_tokens(task.inputs, [0] * rows)]
        for step in range(task.new_tokens - 1):
            starts = [len(prompt) + step for prompt in task.inputs]
            steps.append(next_tokens([[token] for token in steps[-1]], starts))
        return np.transpose(steps).tolist()

    return Runner(call)


def _context(task: Generation, seat: Seat) -> Any:
    import llama_cpp

    folder = converted(task.model.location, seat, write_gguf.__name__)
    llama_cpp.llama_backend_init()
    loading = llama_cpp.llama_model_default_params()
    loading.n_gpu_layers = 0 if seat.device == "cpu" else -1
    model = llama_cpp.llama_model_load_from_file(bytes(folder / write_gguf.FILE), loading)

    settings = llama_cpp.llama_context_default_params()
    settings.n_seq_max = len(task.inputs)
    settings.n_ctx = len(task.inputs) * (max(map(len, task.inputs)) + task.new_tokens)
    settings.n_threads = settings.n_threads_batch = seat.threads
    context = model and llama_cpp.llama_init_from_model(model, settings)
    if not context:
        raise RuntimeError("llama.cpp cannot load the converted model")
    return context


LLAMA_CPP = Contestant(
    "llama.cpp",
    "llama.cpp, float16",
    "peer",
    build,
    ("llama_cpp",),
    reduced_precision=True,  # it rounds the activations and the cache too
    supports=write_gguf.OPTIONS,
)
