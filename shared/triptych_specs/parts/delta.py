"""The gated delta rule: `modern/delta.py`."""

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
)


class GatedDeltaRule(Part):
    title, tag = "Gated delta rule", "delta"
    kernel_arguments, kernel_results = ("query", "key", "value", "decay", "strength"), ("heads",)

    def maps(self) -> list[LinearMap]:
        heads, key_heads, d_key, d_value = self.config.delta_sizes
        keys, values = Width("d_delta_k", key_heads * d_key), Width("d_delta_v", heads * d_value)
        return [
            LinearMap("query", self.d, keys, False, "x", "Q/K/V"),
            LinearMap("key", self.d, keys, False, "x", "Q/K/V"),
            LinearMap("value", self.d, values, False, "x", "Q/K/V"),
            LinearMap("decay", self.d, self.heads, True),
            LinearMap("strength", self.d, self.heads, False),
            LinearMap("gate", self.d, values, False, "x"),
            LinearMap("output", values, self.d, False),
        ]

    def norms(self) -> list[Norm]:
        return [Norm("heads_norm", Width("d_value", self.config.delta_sizes[3]), "rms", False)]

    def arrays(self) -> list[Stored]:
        taps = Width("taps", self.config.delta_taps)
        shape, std = (taps, self.channels), taps.size**-0.5
        return [
            Stored("convolution.weight", shape, "weights", "convolution", std=std),
            # So that the heads forget at different rates, over some tens of tokens.
            Stored("log_rate", (self.heads,), "weights", "decay", mean=-3, std=1),
        ]

    def steps(self, call: Call) -> list[Step]:
        heads, _, d_key, d_value = self.config.delta_sizes
        tokens = call.rows, call.queries
        x, keys, values = (*tokens, self.d.size), (*tokens, heads, d_key), (*tokens, heads, d_value)
        return [
            Step("query", x, keys, self.shapes("query")),
            Step("key", x, keys, self.shapes("key")),
            Step("value", x, values, self.shapes("value")),
            self.linear_step("decay", call),
            self.linear_step("strength", call),
            Step("heads", values, (*tokens, heads * d_value)),
            Step("heads_norm", values, values, self.shapes("heads_norm")),
            self.linear_step("gate", call),
            self.linear_step("output", call, as_result=True),
        ]

    def state(self) -> State:
        """The matrices, and the tokens that the convolution still reaches."""
        recent = (self.config.delta_taps - 1) * self.channels.size
        return State("recurrent", per_sequence=recent, running_sums=self.matrices)

    def multiply_adds(self, call: Call) -> dict[str, int]:
        """A token reads the matrices with its key, writes to them, and reads with its query."""
        return super().multiply_adds(call) | {"attention": 3 * call.queries * self.matrices}

    def saved(self, call: Call) -> Bytes:
        """The recurrence keeps each token's matrices twice: faded, and then written to."""
        config, (heads, key_heads, d_key, d_value) = self.config, self.config.delta_sizes
        channels, earlier = self.channels.size, config.delta_taps - 1
        convolved = channels * (2 + (config.activation != "relu")) + 2 * key_heads
        keys = heads * d_key * (2 if call.rows == 1 else 3)  # several rows' are copied to multiply
        inner = self.d.size + convolved + 5 * heads + keys + 6 * heads * d_value
        saved = call.bytes(
            call.queries,
            attention=inner,
            attention_weights=2 * self.matrices,
            layer_norm=heads * self.norms()[0].saved(),
        )
        saved += call.bytes(1, attention=earlier * channels, attention_weights=self.matrices)
        order = INT64 * (2 * call.queries + earlier + 1) + call.queries  # of the real tokens
        return saved + Bytes(attention=2 * heads * call.number, ids_and_masks=call.rows * order)

    def widest(self, call: Call) -> int:
        return 4 * call.queries * self.channels.size + 4 * self.matrices

    def notes(self) -> list[str]:
        return [f"convolution over {self.config.delta_taps}"]

    @property
    def heads(self) -> Width:
        return Width("h_delta", self.config.delta_sizes[0])

    @property
    def channels(self) -> Width:
        return Width("d_conv", sum(linear.d_out.size for linear in self.maps()[:3]))

    @property
    def matrices(self) -> int:
        heads, _, d_key, d_value = self.config.delta_sizes
        return heads * d_key * d_value
