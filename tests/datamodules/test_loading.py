import ctypes
import gc
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from compvqa.datamodules import Loader
from compvqa.datamodules.batches import distinct_photos, moved_with_counts
from compvqa.datamodules.device_store import DeviceStore, Places
from compvqa.datamodules.serving import EvaluationBatches
from compvqa.run.assembly import initial_backbone
from compvqa.run.preparation import checked_corpus
from helpers import assembled, dump, on_root, small


def loader(split, shuffle=False):
    experiment = small()
    corpus = checked_corpus(experiment)
    return Loader(corpus, split, initial_backbone(experiment, corpus).tokeniser, shuffle)


@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
def test_ranks_cover_an_evaluation_split_in_equally_many_batches(ranks):
    load = loader("val")
    shares = [list(EvaluationBatches(load, 7, rank, ranks)) for rank in range(ranks)]
    assert len({len(share) for share in shares}) == 1
    assert {row for share in shares for batch in share for row in batch.rows.tolist()} == set(range(len(load.table)))


def test_shuffling_gives_every_question_another_image():
    plain, shuffled = (loader("val", shuffle).regions(range(5)).features[:, 0] for shuffle in (False, True))
    assert (plain != shuffled).any(dim=1).all()
    assert sorted(plain.tolist()) == sorted(shuffled.tolist())


@pytest.mark.parametrize("way", ["plain", "shuffled", "on the device"])
def test_rows_have_the_same_photo_number_exactly_if_they_have_the_same_regions(way):
    load = loader("train", shuffle=way == "shuffled")
    if way == "on the device":
        corpus = checked_corpus(small())
        load.places = Places.of(corpus.store, corpus.store_rows["train"])
    samples = load.samples(np.arange(20)[::-1].copy())
    samples = moved_with_counts(samples, "cpu")
    if load.places:
        samples = DeviceStore(load.places, torch.device("cpu")).fill(samples)
    features = samples.images.features.flatten(1)
    assert 1 < len(samples.photos.unique()) < 20
    assert torch.equal(samples.photos[:, None] == samples.photos, (features[:, None] == features).all(dim=2))


def test_distinct_photos_are_found_by_their_first_rows():
    first_rows, places = distinct_photos(torch.tensor([9, 4, 9, 9, 6, 4]))
    assert first_rows[places].tolist() == [0, 1, 0, 0, 4, 1]
    assert len(first_rows) == 3


def test_offsets_lead_back_to_the_text():
    tokens = loader("val").tokens(["Is there a dog?", "dogs"])
    assert tokens.word_mask.tolist() == [[False, *[True] * 5, False], [False, True, *[False] * 5]]
    assert tokens.mask.sum(dim=1).tolist() == [7, 3]
    assert tokens.offsets[0, 4].tolist() == [11, 14]


def test_batches_can_be_made_in_a_spawned_worker():
    _, batches = assembled(small("gqa_lxmert_sups"))
    expected = batches[1]
    message = pickle.dumps(batches)
    torch.testing.assert_close(pickle.loads(message)[1].drawn, expected.drawn)
    assert len(message) < 30_000  # paths, not data


PR_SET_THP_DISABLE = 41  # of linux/prctl.h


class Measured:
    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        # The kernel's merging of pages into huge ones would show as steps of 2 MB, at any moment.
        ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
        self.batches[index]
        ctypes.CDLL(None).malloc_trim(0)  # freed memory that glibc keeps is no growth
        lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty")) * 1024


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/smaps_rollup").exists(), reason="reads Linux's memory accounting")
def test_a_workers_memory_does_not_grow_over_an_epoch(toy_copy):
    """As Python objects, these questions would cost a forked worker 15 MB for their texts alone."""
    path = toy_copy / "train_balanced_questions.json"
    images = sorted({record["imageId"] for record in json.loads(path.read_text()).values()})
    texts = [f"Is there a {'x' * 200}{index}?" for index in range(60_000)]
    dump(path, {f"q{i}": {"imageId": images[i % 20], "question": text, "answer": "no"} for i, text in enumerate(texts)})
    lines = (json.dumps({"question": text, "paraphrases": [text.replace("Is", "Was")]}) for text in texts)
    (toy_copy / "paraphrases.jsonl").write_text("\n".join(lines))
    settings = ["data.batch_size=200", "regularisers.sups.k_q=1", "regularisers.sups.k_v=1"]
    settings.append("data.whole_texts=false")  # the tokeniser cannot tell these questions apart
    settings.append("mining.question_supports.filters.meaning=false")
    _, batches = assembled(small("gqa_lxmert_sups", *on_root(toy_copy), *settings))
    gc.freeze()  # a collection in either process would unshare the pages of what earlier tests left
    private = np.array(
        list(DataLoader(Measured(batches), batch_size=None, num_workers=1, multiprocessing_context="fork"))
    )
    assert len(private) == 300
    assert private[-1] - private[30] < 5e6
