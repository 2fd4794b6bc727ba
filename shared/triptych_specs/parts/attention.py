"""Attention: the paper's, and `modern/grouped.py` with the kernel of `modern/kernel.py`."""

from triptych_specs.parts.description import (
    INT64,
    Bytes,
    Call,
    LinearMap,
    Norm,
    Part,
    State,
    Step,
    Stored,
    Width,
    describe_norm,
)


class Attention(Part):
    title, tag = "Attention", "attention"
    kernel_arguments, kernel_results = ("query", "key", "value"), ("heads", "weights")

    def maps(self) -> list[LinearMap]:
        config, d, bias = self.config, self.d, self.config.attention_bias
        source = "x" if self.is_own else "source"
        return [
            LinearMap("query", d, self.d_q, bias, "x", "Q/K/V"),
            LinearMap("key", d, self.d_kv, bias, source, "Q/K/V"),
            LinearMap("value", d, self.d_kv, bias, source, "Q/K/V"),
            *[LinearMap("gate", d, self.d_q, bias, "x")] * config.attention_gate,
            LinearMap("output", self.d_q, d, config.biases_attention_output),
        ]

    def norms(self) -> list[Norm]:
        config, head = self.config, Width("d_head", self.config.d_head)
        query, key = (self.d_q, self.d_kv) if config.qk_norm_across_heads else (head, head)
        norms = [describe_norm(config, "query_norm", query), describe_norm(config, "key_norm", key)]
        return norms if config.qk_norm else []

    def arrays(self) -> list[Stored]:
        heads = Width("h", self.config.num_heads)
        sinks = Stored("kernel.sinks.weight", (heads,), "biases", "sinks")
        return [sinks] if self.config.attention_sinks else []

    def steps(self, call: Call) -> list[Step]:
        config = self.config
        query = self.linear_step("query", call, config.num_heads, config.d_head)
        return [
            query,
            self.linear_step("key", call, config.kv_heads, config.d_head),
            self.linear_step("value", call, config.kv_heads, config.d_head),
            *self.kernel_steps(call, query, config.d_head),
            *([self.linear_step("gate", call)] if config.attention_gate else []),
            self.linear_step("output", call, as_result=True),
        ]

    def state(self) -> State:
        window = self.config.window
        if not self.is_own:
            return State("source", 2 * self.d_kv.size)
        return State("windowed" if window else "full", 2 * self.d_kv.size, window=window)

    def multiply_adds(self, call: Call) -> dict[str, int]:
        """A score and a share of a value, for every query head: sharing keys saves none of them."""
        pairs = call.queries * call.keys
        return super().multiply_adds(call) | {"attention": 2 * pairs * self.d_q.size}

    def saved(self, call: Call) -> Bytes:
        config, d_q = self.config, self.d_q.size
        # A gate keeps its result, and what it multiplies, which a fused kernel has kept already.
        gated = (2 * d_q) * config.attention_gate
        saved = call.bytes(call.queries, attention=config.d_model + 2 * d_q + gated)
        saved += call.bytes(call.keys, attention=2 * (self.d_kv.size if call.fused else d_q))
        sizes = {"query_norm": call.queries * d_q, "key_norm": call.keys * self.d_kv.size}
        for norm in self.norms():
            saved += call.bytes(sizes[norm.name] // norm.width.size, layer_norm=norm.saved())
        return saved + self.saved_by_kernel(call)

    def widest(self, call: Call) -> int:
        """The scores, masked, their softmax, and that zeroed."""
        return 0 if call.fused else 4 * self.config.num_heads * call.queries * call.keys

    def notes(self) -> list[str]:
        config, is_own = self.config, self.is_own
        notes = {
            f"key heads: {config.kv_heads}": config.kv_heads < config.num_heads,
            "Q and K normed": config.qk_norm,
            "Q and K rotated": is_own and config.d_rotary,
            "relative bias": is_own and config.positions == "relative",
            f"window of {config.window or 0:,}": is_own and config.window,
            "sinks": config.attention_sinks,
            "gated": config.attention_gate,
        }
        return [note for note, applies in notes.items() if applies]

    def without_gradient(self) -> list[str]:
        """A key's bias adds the same to each of a query's scores, which a softmax ignores."""
        config = self.config
        is_turned = config.qk_norm or (self.is_own and config.d_rotary)
        return [] if is_turned or config.attention_cap or config.attention_sinks else ["key.bias"]

    @property
    def keeps_mask(self) -> bool:
        return not (self.config.attention_sinks or (self.is_own and self.config.window))

    @property
    def is_own(self) -> bool:
        return self.name == "self_attention"

    @property
    def d_q(self) -> Width:
        size = self.config.num_heads * self.config.d_head
        return self.d if size == self.d.size else Width("d_q", size)

    @property
    def d_kv(self) -> Width:
        size = self.config.kv_heads * self.config.d_head
        return self.d_q if size == self.d_q.size else Width("d_kv", size)

    def kernel_steps(self, call: Call, query: Step, d_value: int) -> list[Step]:
        config, tables = self.config, self.shapes("kernel")
        if self.is_own and config.positions == "relative":  # which the whole stack shares
            tables["relative_bias.weight"] = config.relative_buckets, config.num_heads
        weights = call.rows, config.num_heads, call.queries, call.keys
        heads = call.rows, call.queries, config.num_heads * d_value
        return [Step("weights", query.output, weights, tables), Step("heads", weights, heads)]

    def saved_by_kernel(self, call: Call) -> Bytes:
        """With the rotation before it."""
        config, pairs = self.config, call.queries * call.keys
        # A cosine and a sine for each pair that is turned, once for Q and once for K.
        waves = 2 * call.position_rows * call.queries * config.d_rotary * self.is_own
        saved = Bytes(ids_and_masks=waves * call.number)
        if call.fused:  # the logarithm of each softmax's sum, in float32 at least
            sums = call.rows * call.queries * config.num_heads
            return saved + Bytes(attention_weights=sums * max(call.number, 4))
        copies = 3 if config.attention_cap else 2
        saved += call.bytes(pairs, attention_weights=copies * config.num_heads)
        if config.attention_sinks:  # one more column
            saved += call.bytes(call.queries, attention_weights=2 * config.num_heads)
        if not self.keeps_mask:  # it makes its own
            is_square = self.is_own and (config.window or self.stack == "decoder")
            columns = call.keys + config.attention_sinks
            saved["ids_and_masks"] += call.rows * (call.queries if is_square else 1) * columns
        if self.is_own and config.positions == "relative":
            saved["ids_and_masks"] += call.position_rows * pairs * INT64
        return saved
