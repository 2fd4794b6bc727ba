"""What stands outside the layers: the tables, the extra norms, and the output layer or head."""

from collections.abc import Iterator

from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.parts.description import LinearMap, Stored, Width, describe_norm


def vocabulary(config: TransformerConfig, stack: Stack) -> Width:
    symbol = "V" if config.shares_token_table else "V_src" if stack == "encoder" else "V_tgt"
    return Width(symbol, config.vocab_size(stack))


def around_layers(config: TransformerConfig, stack: Stack) -> Iterator[Stored]:
    """A table that is shared is listed for each stack."""
    d = Width("d", config.d_model)

    def table(name: str, rows: Width) -> Stored:
        return Stored(f"{stack}.embedding.{name}.weight", (rows, d), "weights", f"{stack} {name}")

    yield table("tokens", vocabulary(config, stack))
    if config.positions == "learned":
        yield table("positions", Width("P", config.position_offset + config.max_len))
    if config.positions == "relative":  # which all the layers share, under the name of the first
        name = f"{stack}.layers.0.self_attention.kernel.relative_bias.weight"
        widths = Width("B", config.relative_buckets), Width("h", config.num_heads)
        yield Stored(name, widths, "weights", f"{stack} relative bias")
    if config.type_vocab_size and stack == "encoder":
        yield table("types", Width("T", config.type_vocab_size))
    if config.embedding_norm:
        norm = describe_norm(config, f"{stack}.embedding.norm")
        yield from norm.stored(f"{stack} embedding norm")
    if config.final_norm:
        yield from describe_norm(config, f"{stack}.norm").stored(f"{stack} final norm")


def output_maps(config: TransformerConfig) -> list[LinearMap]:
    """From the last stack's states to logits. A tied output layer is listed too."""
    d, labels = Width("d", config.d_model), Width("C", config.num_labels)
    if config.predicts_tokens:
        vocab = vocabulary(config, "decoder")
        return [LinearMap("output", d, vocab, config.output_bias, label="output layer")]
    maps = [LinearMap("head.labels", d, labels, config.output_bias, label="task head")]
    if config.task_head == "sequence" and config.pooler != "none":
        maps.insert(0, LinearMap("head.pooler", d, d, True, label="pooler"))
    return maps if config.num_labels else []


def outer_weights(config: TransformerConfig) -> list[Stored]:
    around = [x for stack in config.stacks for x in around_layers(config, stack)]
    return [*around, *(x for linear in output_maps(config) for x in linear.stored())]


def tied_names(config: TransformerConfig) -> list[str]:
    """The weights that are another under an earlier name, and so are not stored."""
    tied = {
        "decoder.embedding.tokens.weight": config.shares_token_table,
        "output.weight": config.ties_output,
    }
    return [name for name, is_tied in tied.items() if is_tied]
