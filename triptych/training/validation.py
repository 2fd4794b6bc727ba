"""How good the model is on pairs that it does not train on."""

from collections.abc import Iterator
from dataclasses import dataclass

from triptych.generation.settings import GenerationSettings
from triptych.loading.loaded import LoadedModel
from triptych.text.tokenization import JsonTokenizer
from triptych.training.corpus import EncodedCorpus
from triptych.training.packing import Packer
from triptych.training.snapshots import Snapshot
from triptych.training.steps import Trainer, mean_loss
from triptych.training.subwords import START_ID


@dataclass(frozen=True)
class Bleu:
    score: float
    signature: str  # sacrebleu's record of how it was computed


def corpus_bleu(translations: list[str], references: list[str]) -> Bleu:
    """sacrebleu's default, on detokenised text."""
    from sacrebleu.metrics import BLEU  # here, because `show` and `report` import this file too

    metric = BLEU()
    return Bleu(metric.corpus_score(translations, [references]).score, str(metric.get_signature()))


class Validator:
    def __init__(self, pairs: EncodedCorpus, batch_tokens: int) -> None:
        self.text = pairs.text
        self.batches = [*Packer(pairs.sources, pairs.targets, batch_tokens, START_ID).in_order()]

    def loss(self, trainer: Trainer) -> float:
        """Per target token, label-smoothed like the training loss. All processes must call this."""
        return mean_loss(trainer.loss, self.batches)

    def translate(
        self, snapshot: Snapshot, generation: GenerationSettings, impl: str, device: str
    ) -> Iterator[str]:
        """On the CPU, NumPy does this: it judges both frameworks alike and compiles nothing."""
        tokenizer, weights = JsonTokenizer(snapshot.tokenizer), snapshot.state.weights
        impl = "numpy" if device == "cpu" else impl
        model = LoadedModel.from_weights(
            snapshot.config, weights, tokenizer, generation, impl, device
        )
        return (result.text for result in model.stream(self.text.sources))
