"""Latent attention: `modern/latent.py`."""

from triptych_specs.parts.attention import Attention
from triptych_specs.parts.description import (
    Bytes,
    Call,
    LinearMap,
    Norm,
    State,
    Step,
    Stored,
    Width,
)


class LatentAttention(Attention):
    title, tag = "Latent attention", "latent"

    def maps(self) -> list[LinearMap]:
        config, d, bias = self.config, self.d, self.config.attention_bias
        query = [LinearMap("query", d, self.d_q, False, "x")]
        if config.d_query_latent:
            narrow = Width("r_q", config.d_query_latent)
            query = [
                LinearMap("query_latent", d, narrow, bias, "x"),
                LinearMap("query", narrow, self.d_q, False),
            ]
        return [
            *query,
            LinearMap("latent", d, self.d_latent, bias, "x"),
            LinearMap("shared_key", d, Width("d_shared_key", config.d_shared_key), bias, "x"),
            LinearMap("output", self.d_v, d, config.biases_attention_output),
        ]

    def norms(self) -> list[Norm]:
        latents = [x for x in self.maps() if x.name.endswith("latent")]
        return [Norm(f"{x.name}_norm", x.d_out, "rms", bias=False) for x in latents]

    def arrays(self) -> list[Stored]:
        """K's and V's matrices are also used transposed, so they are no plain linear maps."""
        d_k = Width("d_k", self.config.num_heads * self.config.d_head)
        return [
            Stored("key.weight", (self.d_latent, d_k), "weights", "K/V"),
            Stored("value.weight", (self.d_latent, self.d_v), "weights", "K/V"),
            *super().arrays(),
        ]

    def steps(self, call: Call) -> list[Step]:
        config, heads = self.config, self.config.num_heads
        first = [self.linear_step(x.name, call) for x in self.maps()[:-1] if x.name != "query"]
        query = self.linear_step("query", call, heads, config.d_head + config.d_shared_key)
        latent, d_value = (call.rows, call.keys, self.d_latent.size), self.d_v.size // heads
        return [
            *first,
            query,
            Step("key", latent, query.output, self.shapes("key")),
            Step("value", latent, (*latent[:2], heads, d_value), self.shapes("value")),
            *self.kernel_steps(call, query, d_value),
            self.linear_step("output", call, as_result=True),
        ]

    def state(self) -> State:
        config = self.config
        return State("latent", self.d_latent.size + config.d_shared_key, window=config.window)

    def multiply_adds(self, call: Call) -> dict[str, int]:
        """With a cache, K's and V's matrices meet the queries, and the heads meet the latent."""
        config, work = self.config, super().multiply_adds(call)
        d_k = config.num_heads * config.d_head
        work["projections"] += call.queries * self.d_latent.size * (d_k + self.d_v.size)
        absorbed = 2 * config.num_heads * self.state().per_token
        per_pair = absorbed if call.cached else self.d_q.size + self.d_v.size
        return work | {"attention": call.queries * call.keys * per_pair}

    def saved(self, call: Call) -> Bytes:
        latents = sum(norm.width.size for norm in self.norms())
        inner = self.d.size + latents + 2 * self.d_q.size + 2 * self.d_v.size
        norms = sum(norm.saved() for norm in self.norms())
        own = call.bytes(call.queries, attention=inner, layer_norm=norms)
        return own + self.saved_by_kernel(call)

    def widest(self, call: Call) -> int:
        """Its Q, K, V and heads are wider than those of plain attention."""
        wider = max(self.d_q.size, self.d_v.size) - self.config.num_heads * self.config.d_head
        return super().widest(call) + 6 * call.queries * wider

    def notes(self) -> list[str]:
        return [f"latent of {self.d_latent.size:,}", *super().notes()]

    def without_gradient(self) -> list[str]:
        return [f"shared_{name}" for name in super().without_gradient()]

    @property
    def d_latent(self) -> Width:
        return Width("r_kv", self.config.d_latent or 0)

    @property
    def d_q(self) -> Width:
        config = self.config
        return Width("d_q", config.num_heads * (config.d_head + config.d_shared_key))

    @property
    def d_v(self) -> Width:
        config = self.config
        return Width("d_v", config.num_heads * (config.value_head_size or config.d_head))
