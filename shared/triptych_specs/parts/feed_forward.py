"""One feed-forward network: the paper's, and those of `modern/gated.py`."""

from triptych_specs.parts.description import Bytes, Call, LinearMap, Part, Step, Width


class FeedForward(Part):
    title, tag = "Feed-forward", "dense"

    def maps(self) -> list[LinearMap]:
        return self.network(Width("d_ff", self.config.d_ff))

    def steps(self, call: Call) -> list[Step]:
        first, *rest, _ = (self.linear_step(linear.name, call) for linear in self.maps())
        activation = Step("activation", first.output, first.output)
        return [first, activation, *rest, self.linear_step("output", call, as_result=True)]

    def saved(self, call: Call) -> Bytes:
        kept = self.d.size + self.copies_saved * self.config.d_ff
        return call.bytes(call.queries, feed_forward=kept)

    def widest(self, call: Call) -> int:
        """One expert may get every token."""
        hidden = max(x.d_out.size for x in self.maps() if x.name.endswith("hidden"))
        return (3 if self.config.gated_feed_forward else 2) * call.queries * hidden

    def notes(self) -> list[str]:
        return ["gated"] * self.config.gated_feed_forward + ["clamped"] * bool(
            self.config.gate_limit
        )

    def network(self, hidden: Width) -> list[LinearMap]:
        bias = self.config.feed_forward_bias
        inputs = ("gate", "hidden") if self.config.gated_feed_forward else ("hidden",)
        first = [LinearMap(name, self.d, hidden, bias, "x") for name in inputs]
        return [*first, LinearMap("output", hidden, self.d, bias)]

    @property
    def copies_saved(self) -> int:
        """Of the hidden layer. ReLU's gradient needs only its result, which is kept anyway."""
        config = self.config
        if config.gate_limit:  # both inputs of the clamps, and the factors of two products
            return 7
        return 1 + (config.activation != "relu") + 2 * config.gated_feed_forward
