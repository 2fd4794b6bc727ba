"""The choices that a model has made: where the config that was found is not the usual one."""

from collections.abc import Iterator
from dataclasses import replace

from triptych.verify.check import sites
from triptych.verify.check.causes import evidence, witness
from triptych.verify.check.diagnosis import Findings
from triptych.verify.check.faults import FAULTS, defaults, masks, tensors
from triptych.verify.check.faults.fault import Key, Settings, at
from triptych.verify.check.modules.adapter import Adapter
from triptych.verify.check.modules.placement import describe
from triptych.verify.check.result import Cause, CauseId
from triptych.verify.check.spelling import keywords
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import first_few

# Fields in which a model may differ from the one that it is meant to be like.
SIZES = frozenset(
    (
        *("src_vocab_size", "tgt_vocab_size", "type_vocab_size", "src_pad_id", "tgt_pad_id"),
        *("d_model", "d_ff", "d_expert", "num_heads", "num_kv_heads", "head_size", "num_experts"),
        *("num_encoder_layers", "num_decoder_layers", "max_len", "relative_buckets", "dropout"),
    )
)

_OUTPUT_NORM = "output_norm.weight"
# Choices that the tensors show: the cause, the part, and the end of one such weight's name.
SHAPED: dict[str, tuple[CauseId, str, str]] = {
    "gated_feed_forward": ("gate", "a gate in its feed-forward layers", "gate.weight"),
    "sandwich_norm": ("norm-order", "a second norm on each sublayer's result", _OUTPUT_NORM),
    "norm_after_sublayer": ("norm-order", "its norms on each sublayer's result", _OUTPUT_NORM),
    "attention_bias": ("missing-bias", "biases on queries, keys and values", "query.bias"),
    "attention_output_bias": (
        "missing-bias",
        "a bias on attention's output",
        "attention.output.bias",
    ),
    "feed_forward_bias": ("missing-bias", "biases in its feed-forward layers", "hidden.bias"),
    "output_bias": ("missing-bias", "a bias on its logits", "output.bias"),
    "router_bias": ("missing-bias", "a bias in its routers", "router.bias"),
    "norm_bias": ("missing-bias", "biases in its norms", "norm.bias"),
    "tie_embeddings": ("unused-weight", "another tying of its tables", "tokens.weight"),
    "expert_pattern": ("routing", "its experts in other layers", "router.weight"),
}
# Of those and of the sizes, these are worth a line even if they contradict nothing.
_ANNOUNCED: dict[str, tuple[CauseId, str, str]] = {
    "num_kv_heads": (
        "grouped-queries",
        "key and value heads that its query heads share",
        "key.weight",
    ),
    "head_size": ("head-split", "a head size of its own", "query.weight"),
    "num_experts": ("routing", "a mixture of experts", "router.weight"),
    **{
        field: SHAPED[field]
        for field in ("gated_feed_forward", "sandwich_norm", "norm_after_sublayer")
    },
}
# Fields that are a part of the choice that another makes.
_DEPENDENT = {
    "rotary_scaling": (
        "rotary_factor",
        "rotary_original_len",
        "rotary_slow_turns",
        "rotary_fast_turns",
        "rotary_truncate",
    ),
    "qk_norm": ("qk_norm_across_heads",),
    "window": ("window_pattern",),
}
_USUAL = {name: field.default for name, field in TransformerConfig.model_fields.items()}


class Choices:
    """`config` is the one that was found, less guesses that turned out to have no effect."""

    def __init__(self, adapter: Adapter, findings: Findings, meant: Settings) -> None:
        self.adapter, self.findings, self.meant = adapter, findings, meant
        self.config, self.usual = adapter.config, _USUAL | meant
        self.causes = [*self._from_tensors(), *self._from_padding()]
        followers = {field for fields in _DEPENDENT.values() for field in fields}
        for field in _USUAL:
            if field not in (*SIZES, *SHAPED, *followers) or (
                field == "num_heads" and field in meant
            ):
                self._from_behaviour((field, *_DEPENDENT.get(field, ())))
        if self.config.norm == "rms":
            self.config = self.config.replace(norm_bias=True)

    def _cause(self, cause: Cause, fix: str) -> Cause:
        return replace(
            cause, fix=f"pass {keywords(cause.settings)} if that is meant. Otherwise: {fix}"
        )

    def _from_tensors(self) -> Iterator[Cause]:
        like = self.config.model_copy(update={field: self.usual[field] for field in SHAPED})
        unseen = ("output_bias", "tie_embeddings") if self.adapter.headless else ()
        for field, (cause, part, end) in (SHAPED | _ANNOUNCED).items():
            value = _effective(self.config, field)
            usual = self.usual[field] if field in SIZES else _effective(like, field)
            is_compared = field in _ANNOUNCED or (field in self.meant and field not in unseen)
            if value == usual or value is None or not is_compared:
                continue
            places = [place for name, place in self.adapter.paired.items() if name.endswith(end)]
            seen = (
                f"it uses {describe(places[-1])}" if places and value else "it has no such tensor"
            )
            does = f"has {part}" if value else f"lacks {part}"
            found = Cause(cause, does, seen, "", settings={field: value})
            yield self._cause(found, f"build it with {keywords({field: usual})}")

    def _from_padding(self) -> Iterator[Cause]:
        for stack in self.config.stacks:
            side = "src" if stack == "encoder" else "tgt"
            pad_id, field = self.config.pad_id(stack), f"{side}_pad_id"
            if pad_id == self.usual[field]:
                continue
            if pad_id is None:
                is_harmless = stack == "decoder"
                does = f"masks no padding in {side}"
                does += ", which right-padded rows do not need" * is_harmless
                seen = "each likely pad id acts as any other id does"
                size = 0.0 if is_harmless else None
            else:
                does = f"takes id {pad_id} for padding in {side}"
                seen = "that id acts otherwise than another id with the same embedding"
                attending = (s for s in sites.attentions(self.config) if s.key_stack == stack)
                size = self.findings.usual.size(at(attending, {masks.PAD_ID: self.usual[field]}))
            found = Cause("padding-mask", does, seen, "", size, settings={field: pad_id})
            yield self._cause(found, f"mask id {self.usual[field]}")

    def _from_behaviour(self, fields: tuple[str, ...]) -> None:
        config, findings = self.adapter.config, self.findings
        settings = {f: getattr(config, f) for f in fields if getattr(config, f) != self.usual[f]}
        if not settings:
            return
        as_usual = {field: self.usual[field] for field in settings}
        usual = config.model_copy(update=as_usual)
        own = defaults(config)
        undone = {
            (fault, site): value
            for fault, site in own
            if (fault, site) in findings.read
            and (fault, site) not in findings.variant
            and fault is not tensors.SOURCE
            and (value := fault.default_at(usual, site)) != own[fault, site]
        }
        has_table = not {config.positions, usual.positions}.isdisjoint(("learned", "relative"))
        if "positions" in settings and has_table:
            self._from_table(config.positions, usual.positions)
        elif not undone:
            self.config = self.config.model_copy(update=as_usual)
        elif findings.is_needed(undone):
            if "position_offset" in settings:
                settings["max_len"] = config.max_len
            self.causes.append(self._measured(undone, usual, settings))

    def _from_table(self, positions: str, usual: str) -> None:
        if positions == "learned" and "positions" not in self.meant:
            return
        cause: CauseId = "relative-bias" if "relative" in (positions, usual) else "positions"
        does = {
            "learned": "learns its positions",
            "relative": "adds T5's relative bias to its scores",
        }
        summary = does.get(positions, f"has no table of {usual} positions")
        found = Cause(
            cause, summary, "its tensors show that", "", settings={"positions": positions}
        )
        self.causes.append(self._cause(found, f"build it with positions={usual!r}"))

    def _measured(
        self, undone: dict[Key, object], usual: TransformerConfig, settings: Settings
    ) -> Cause:
        findings, config = self.findings, self.adapter.config
        fault, site = min(
            undone, key=lambda key: (key[0].field not in settings, FAULTS.index(key[0]))
        )
        own = defaults(config)
        words = fault.words(usual, value := own[fault, site])
        rest = {**findings.variant, **undone}
        probe = witness(findings.comparison, findings.matched, rest)
        seen = evidence(findings.comparison, findings.variant, rest, probe)
        where = tuple(str(place) for k, place in undone if k is fault and own[k, place] == value)
        size = findings.usual.size(undone)
        if len(where) < sum(its is fault for its, _ in findings.read) and fault.shows_late:
            words = words._replace(does=f"{words.does}, in {first_few(where)}")
        return self._cause(
            Cause(words.cause, words.does, seen, "", size, where, settings), words.fix
        )


def _effective(config: TransformerConfig, field: str) -> object:
    """A field's value, in the one spelling that says what the model has."""
    value = getattr(config, field)
    if field == "attention_output_bias":
        return config.attention_bias if value is None else value
    if field == "tie_embeddings" and len(config.stacks) == 1:
        return "decoder" if config.ties_output and config.has_decoder else "none"
    is_absent = {
        "norm_bias": config.norm == "rms",
        "output_bias": not config.has_decoder,
        **dict.fromkeys(("expert_pattern", "router_bias"), not config.num_experts),
    }
    return None if is_absent.get(field) else value
