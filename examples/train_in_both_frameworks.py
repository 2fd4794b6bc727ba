"""Start a run in PyTorch, finish it in Flax, and translate with NumPy."""

import tempfile

import triptych

with tempfile.TemporaryDirectory() as folder:
    # With no files, the task is built in: German number words into English ones.
    started = triptych.train(folder, impl="torch", overrides={"steps": 150})
    finished = triptych.train(folder, impl="flax", overrides={"steps": 180}, resume=True)
    print(started, finished, sep="\n\n")
    print(triptych.load(folder, impl="numpy").generate("zweiundvierzig siebenundneunzig"))
