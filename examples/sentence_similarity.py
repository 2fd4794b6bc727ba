"""Embed sentences with a BERT checkpoint in Flax. Downloads 90 MB."""

import jax.numpy as jnp

from triptych import load

sentences = ["Two dogs play in the snow.", "Puppies romp outside in winter.", "The bank is shut."]
bert = load("sentence-transformers/all-MiniLM-L6-v2", impl="flax")
inputs = bert.tokenize(sentences)
states = bert.model(**inputs)

# This model was trained for the mean over the real tokens, at unit length.
is_real = inputs["src"] != bert.config.src_pad_id
vectors = states.mean(axis=1, where=is_real[..., None])
vectors /= jnp.linalg.norm(vectors, axis=-1, keepdims=True)
for sentence, similarity in zip(sentences, vectors @ vectors[0], strict=True):
    print(f"{similarity:5.2f}  {sentence}")
