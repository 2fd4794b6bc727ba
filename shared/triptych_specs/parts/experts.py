"""A mixture of experts: `modern/experts.py` and `modern/routing.py`."""

import math
from dataclasses import replace

from triptych_specs.parts.description import Bytes, Call, LinearMap, Step, Stored, Width
from triptych_specs.parts.feed_forward import FeedForward


class MixtureOfExperts(FeedForward):
    tag = "routed"

    def maps(self) -> list[LinearMap]:
        config, experts = self.config, self.experts
        maps = [LinearMap("router", self.d, experts, config.router_bias)]
        for x in self.network(Width("d_expert", config.d_expert or config.d_ff)):
            maps.append(replace(x, name="experts.{}." + x.name, label="experts", copies=experts))
        if config.d_shared_expert:
            for x in self.network(Width("d_shared", config.d_shared_expert)):
                maps.append(replace(x, name=f"shared.{x.name}", label="shared expert"))
        if config.shared_expert_gate:
            maps.append(LinearMap("shared_gate", self.d, Width("", 1), False))
        return maps

    def arrays(self) -> list[Stored]:
        bias = Stored("routing.selection_bias", (self.experts,), "buffers", "selection bias")
        return [bias] if self.config.selection_bias else []

    def steps(self, call: Call) -> list[Step]:
        """Each expert reads other tokens, so they share one step."""
        config, states = self.config, (call.rows, call.queries, self.d.size)
        steps = [self.linear_step("router", call)]
        if config.d_shared_expert:
            steps.append(Step("shared", states, states, self.shapes("shared")))
        if config.shared_expert_gate:
            steps.append(self.linear_step("shared_gate", call))
        matrices: dict[str, tuple[int, ...]] = {
            x.name.rpartition(".")[2]: (config.num_experts, x.d_in.size, x.d_out.size)
            for x in self.maps()
            if x.copies
        }
        return [*steps, Step("", states, states, matrices)]

    def multiply_adds(self, call: Call) -> dict[str, int]:
        chosen = self.config.experts_per_token
        work = sum((chosen if x.copies else 1) * x.d_in.size * x.d_out.size for x in self.maps())
        return {"feed_forward": call.queries * work}

    def saved(self, call: Call) -> Bytes:
        config, d, experts = self.config, self.d.size, self.config.num_experts
        router = d + experts + (experts + 1) * config.renormalize_experts
        # Each chosen expert's input, hidden layer, result and share.
        chosen = 2 * d + self.copies_saved * (config.d_expert or config.d_ff) + 1
        shared = self.copies_saved * (config.d_shared_expert or 0)
        shared += (d + 1) * config.shared_expert_gate
        kept = router + config.experts_per_token * chosen + shared
        flags = Bytes(ids_and_masks=call.rows * call.queries * 2 * experts)
        return call.bytes(call.queries, feed_forward=kept) + flags

    def notes(self) -> list[str]:
        config = self.config
        chosen = f"{config.experts_per_token} of {config.num_experts} experts"
        return [*super().notes(), chosen, *["and a shared one"] * bool(config.d_shared_expert)]

    def idle_parameters(self) -> int:
        expert = sum(math.prod(x.shape) for x in self.stored() if x.copies)
        return (self.config.num_experts - self.config.experts_per_token) * expert

    @property
    def experts(self) -> Width:
        return Width("E", self.config.num_experts)
