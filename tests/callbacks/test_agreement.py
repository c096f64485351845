import json
import pickle
import sys

import pytest
import torch
from lightning import Callback
from torch.nn import functional as F

import compvqa
from compvqa.datamodules import Targets
from compvqa.lightning_modules import Work
from compvqa.probing.rules.negation import Negation
from compvqa.probing.rules.order import Order
from compvqa.run.assembly import initial_backbone
from compvqa.run.preparation import checked_corpus, mine
from compvqa.sources.errors import UserError
from helpers import assembled, gradients, on_root, small, trained, weights

PROBES = """
from pathlib import Path
from compvqa.probing import Probe, Variant

class Swap(Probe):
    name = "swap"
    asked = 0
    def variant(self, question):
        Swap.asked += 1
        old, new = Path("swap.txt").read_text().split(">")
        return question.text.replace(old, new)

class Differs(Swap):
    def is_consistent(self, pair, original, variant):
        return original.answer != variant.answer

class Mirrors(Swap):
    def variant(self, question):
        return Variant(question.text, mirrored=True)
"""


def view(name):
    return f"regularisers.agreement.view={name}"


@pytest.fixture
def swap(tmp_path, monkeypatch):
    """Sets what the probe `own_probes.Swap` replaces."""
    (tmp_path / "own_probes.py").write_text(PROBES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield (tmp_path / "swap.txt").write_text
    sys.modules.pop("own_probes", None)


def texts_of(tokeniser, tokens):
    words = {number: word for word, number in tokeniser.vocabulary().items()}
    return [" ".join(words[each] for each in ids[mask].tolist()) for ids, mask in zip(*tokens[:2], strict=True)]


@pytest.fixture(scope="module")
def on_probes():
    return assembled(small("gqa_lxmert_agreement", view("[order,negation]"), "data.batch_size=32"))


def test_each_term_sums_its_views_over_the_batch_size(on_probes):
    module, batches = on_probes
    backbone, load, batch = module.backbone, batches.load, batches[0]
    questions = list(load.table.questions())
    expected = {"agreement/kl": [], "agreement/answer": []}
    for row in batch.samples.rows.tolist():
        question, photo = questions[row], load.regions(load.images_of([row]))
        if swapped := Order().variant(question):
            p, q = (backbone.logits(backbone(load.tokens([each.text]), photo))[0] for each in (question, swapped))
            p, q = torch.distributions.Categorical(logits=p), torch.distributions.Categorical(logits=q)
            kl = torch.distributions.kl_divergence
            expected["agreement/kl"].append((kl(p, q) + kl(q, p)) / 2)
        if negated := Negation().variant(question):
            answers = backbone.blueprint.answers
            opposite = torch.tensor([answers.index({"yes": "no", "no": "yes"}[question.main_answer])])
            fused = backbone(load.tokens([negated.text]), photo)
            expected["agreement/answer"].append(
                backbone.task_loss(fused, Targets(F.one_hot(opposite, len(answers))))[0]
            )
    terms, last = module.terms(batch), backbone.model.answer_head.logit_fc[0].weight
    for name, each in expected.items():
        assert 0 < len(each) < 32
        values = terms[name].value, sum(each) / 32
        torch.testing.assert_close(*values, atol=1e-6, rtol=1e-3)
        found = (torch.autograd.grad(value, last, retain_graph=True) for value in values)
        torch.testing.assert_close(*found, atol=1e-6, rtol=1e-3)


def test_micro_batches_add_up_to_the_batch_although_some_have_no_view(on_probes):
    module, batches = on_probes
    shares = pickle.loads(pickle.dumps(batches))
    shares.passes = 8
    parts = [shares[index] for index in range(8)]
    assert any(None in part.drawn["agreement"].values() for part in parts)
    torch.testing.assert_close(gradients(module, *parts), gradients(module, batches[0]), atol=1e-5, rtol=1e-4)


def test_a_paraphrase_is_one_of_the_rows_supports_and_never_itself():
    module, batches = assembled(small("gqa_lxmert_agreement"))
    batch, load = batches[0], batches.load
    supports = module.schedule.task_draws["agreement"].paraphrases.values("supports", batch.samples.rows.tolist())
    drawn = texts_of(load.tokeniser, batch.drawn["agreement"]["kl"].questions)
    own = texts_of(load.tokeniser, batch.samples.questions)
    for text, original, texts in zip(drawn, own, supports, strict=True):
        assert text != original and text in texts_of(load.tokeniser, load.tokens(texts))


def test_dropout_is_refused_where_there_is_none():
    module, batches = assembled(small("gqa_lxmert_agreement", view("dropout")))
    with pytest.raises(UserError, match="no dropout"):
        module.train().terms(batches[0])
    module, batches = assembled(small("gqa_lxmert_agreement", view("dropout"), "backbone.dropout=0.1"))
    assert module.train().terms(batches[0])["agreement/kl"].value > 0


@pytest.mark.slow
def test_loras_dropout_counts_before_it_has_any_effect():
    module, batches = assembled(small("gqa_vlm", view("dropout"), "backbone.lora.lora_dropout=0.1"))
    assert module.train().terms(batches[0])["agreement/kl"].value < 1e-6
    module, batches = assembled(small("gqa_vlm", view("dropout")))
    with pytest.raises(UserError, match="lora_dropout"):
        module.train().terms(batches[0])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mirror", "changes the photo"),
        ("repeat", "use view=dropout"),
        ("[order,negaton]", "Did you mean 'negation'"),
        ("[]", "name paraphrase, dropout or a probe"),
    ],
)
def test_a_view_that_cannot_train_is_refused_with_the_settings(name, message):
    with pytest.raises(UserError, match=f"regularisers.agreement.view.*{message}"):
        small("gqa_lxmert_agreement", view(name))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [("Differs", "?>!", "Define `expected`"), ("Mirrors", "?>!", "changes the photo"), ("Swap", "?>?", "no variant")],
)
def test_a_probe_that_cannot_train_is_refused(swap, name, change, message):
    swap(change)
    experiment = small("gqa_lxmert", view(f"own_probes.{name}"))
    with pytest.raises(UserError, match=message):
        mine(experiment, checked_corpus(experiment))


def test_its_weight_turns_it_off_and_is_plotted():
    assert not small("gqa_lxmert_agreement", view("negation"), "regularisers.agreement.weight=0").mining
    (agreement,) = small("gqa_lxmert_agreement", view("[synonym,negation]")).regularisers
    assert agreement.axes()[0]["keys"] == ["regularisers.agreement.weight"]
    assert agreement.work() == Work(passes=2, questions=2, passing=4)


def test_variants_are_made_again_only_after_an_edit(swap, tmp_path):
    experiment = small("gqa_lxmert", view("own_probes.Swap"))
    corpus, kind = checked_corpus(experiment), sys.modules["own_probes"].Swap
    assert kind in experiment.plugin_classes()

    def made():
        kind.asked = 0
        (mined,) = mine(experiment, corpus).mined.values()
        return kind.asked, mined.fingerprint

    swap("What color>What hue")
    asked, first = made()
    assert asked == len(corpus.train) and made() == (0, first)
    (tmp_path / "own_probes.py").write_text(f"{PROBES}\n# a comment")
    assert made() == (asked, first)
    swap("What color>What shade")
    assert made()[1] != first


def test_held_out_questions_and_wordings_get_no_label(swap):
    swap("car>dog")
    experiment = small("gqa_lxmert", view("[own_probes.Swap,negation]"), "data.holdout=dog+cat+horse")
    corpus = checked_corpus(experiment)
    with pytest.raises(UserError, match="no variant"):
        mine(experiment, corpus)

    swap("?> now?")
    module, _ = assembled(experiment)
    for mined in module.schedule.task_draws["agreement"].variants:
        assert set(mined.values("variant", corpus.holdout.train_rows)) == {None}
    assert None not in module.schedule.task_draws["agreement"].variants[0].values("variant", corpus.labelled_rows)


def test_a_paraphrase_that_falls_under_the_hold_out_is_left_out(toy_copy):
    settings = [*on_root(toy_copy), "data.holdout=dog+cat+horse", "mining.question_supports.filters.meaning=false"]
    texts = checked_corpus(small("gqa_lxmert", *settings)).train.distinct_texts()[0]
    reworded = {text: text.replace("?", " dog?" if len(text) % 2 else " there?") for text in texts}
    lines = (json.dumps({"question": text, "paraphrases": [other]}) for text, other in reworded.items())
    (toy_copy / "paraphrases.jsonl").write_text("\n".join(lines))
    _, batches = assembled(small("gqa_lxmert_agreement", *settings))
    views = batches[0].drawn["agreement"]["kl"]
    assert 0 < len(views.rows) < 16
    assert not [text for text in texts_of(batches.load.tokeniser, views.questions) if "dog" in text.split()]

    _, batches = assembled(small("gqa_lxmert_sups", *settings, "regularisers.sups.modality=question"))
    supports = texts_of(batches.load.tokeniser, batches[0].drawn["sups"]["question"].others)
    assert supports and not [text for text in supports if "dog" in text.split()]


def test_a_model_of_whole_words_reads_all_of_a_variant_and_starts_as_its_baseline(swap):
    swap("?> " + "truly " * 20 + "so?")
    experiment = small("gqa_mac", view("own_probes.Swap"))
    module, batches = assembled(experiment)
    read = texts_of(module.backbone.tokeniser, batches[0].drawn["agreement"]["kl"].questions)
    assert all(text.endswith("truly " * 20 + "so") for text in read)
    plain = initial_backbone(small("gqa_mac"), checked_corpus(experiment))
    assert module.backbone.tokeniser.max_tokens == plain.tokeniser.max_tokens
    ours = module.backbone.state_dict()
    assert len(ours["embedding.weight"]) == len(plain.embedding.weight) + 2
    assert all(ours[name][: len(tensor)].equal(tensor) for name, tensor in plain.state_dict().items())
    assert gradients(module, batches[0])[1]["backbone.embedding.weight"][-2:].any(dim=1).all()


def test_views_leave_batch_statistics_alone(tmp_path):
    (tmp_path / "xnm.yaml").write_text("parts: [gqa, xnm]")
    module, batches = assembled(small(tmp_path / "xnm.yaml", view("negation"), "backbone.head_norm=batch"))
    assert module.train().terms(batches[0])["agreement/answer"].value > 0
    assert module.backbone.norm.num_batches_tracked == 1 and module.backbone.norm.training


@pytest.mark.slow
def test_a_run_on_probes_resumes_exactly_and_its_scores_carry_a_note(swap, tmp_path):
    swap("What color>What hue")
    settings = [view("[own_probes.Swap,negation,dropout]"), "backbone.dropout=0.1", "data.probes=[negation,order]"]
    settings += ["trainer.max_steps=4", "checkpoint.every_n_steps=2", "data.questions_per_photo=2"]

    class Crash(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            assert batch.task_step < 3

    with pytest.raises(AssertionError):
        trained(tmp_path / "resumed", "gqa_mac", *settings, callbacks=[Crash()])
    resumed, whole = (trained(tmp_path / name, "gqa_mac", *settings) for name in ("resumed", "whole"))
    torch.testing.assert_close(weights(resumed), weights(whole), atol=0, rtol=0)

    def noted(result):
        return [note.split()[8] for note in result["notes"] if note.startswith("The model was trained on the")]

    assert (noted(whole.metrics()["probes"]), noted(whole.metrics()["val"])) == (["negation,"], [])
    root = whole.experiment().config.data.data_set.root
    probes = ["own_probes.Swap", "order"]
    result = compvqa.probe(whole.path, root / "val_balanced_questions.json", probes=probes, out=tmp_path / "probed")
    assert noted(result) == ["swap,"]
    later = trained(tmp_path / "later", "gqa_mac", f"init_from={whole.path}", "data.probes=[negation]", settings[3])
    assert noted(later.metrics()["probes"]) == ["negation,"]
