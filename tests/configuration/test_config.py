import pytest

from compvqa.config import load_experiment
from compvqa.configuration.compose import SHIPPED, read_yaml, shipped
from compvqa.sources.errors import UserError


@pytest.mark.parametrize("preset", ["null", *shipped("presets")])
@pytest.mark.parametrize("name", shipped())
def test_every_experiment_is_valid_and_its_resolved_config_reloads(name, preset, tmp_path):
    experiment = load_experiment(name, [f"preset={preset}", "optimiser.lr=0.123"])
    (tmp_path / "config.yaml").write_text(experiment.to_yaml())
    assert load_experiment(tmp_path / "config.yaml").config == experiment.config


def test_no_shipped_yaml_escapes_that_check():
    experiments = set(shipped().values())
    parts = {
        shipped("parts").get(part) for path in SHIPPED.rglob("*.yaml") for part in read_yaml(path).get("parts", [])
    }
    assert set(SHIPPED.rglob("*.yaml")) <= {
        *experiments,
        *parts,
        *shipped("presets").values(),
        *shipped("clusters").values(),
        *shipped("sweeps").values(),
        SHIPPED / "published" / "figures.yaml",  # see test_reports.py
    }


@pytest.mark.parametrize("cluster", shipped("clusters"))
def test_every_cluster_is_valid(cluster):
    assert load_experiment("gqa_lxmert", [f"cluster={cluster}", "cluster.hours=3"]).config.cluster.hours == 3


def test_the_sups_experiment_has_the_papers_settings():
    flat = load_experiment("gqa_lxmert_sups").flat()
    expected = {
        "data.train": "train",
        "data.batch_size": 32,
        "trainer.max_epochs": 4,
        "trainer.gradient_clip_val": 5,
        "regularisers.sups.k_q": 10,
        "regularisers.sups.k_v": 10,
        "mining.question_supports.size": 24,
        "mining.question_supports.source": "translator",
        "mining.image_supports.size": 128,
    }
    assert {key: flat[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sed=1", "Unknown key 'sed'. Did you mean 'seed'?"),
        ("trainer.max_step=1", "Did you mean 'trainer.max_steps'?"),
        ("optimizer.lr=1", "Did you mean 'optimiser'?"),
        ("lr=1e-3", "Did you mean 'optimiser.lr'?"),
        ("regularisers.sups.lamda_q=1", "Did you mean 'regularisers.sups.lambda_q'?"),
        ("regularisers.sup.k_q=1", "Did you mean 'sups'?"),
        ("backbone.pretrained.weight=x", "Did you mean 'backbone.pretrained.weights'?"),
        ("mining.image_supports.encoder.libary=timm", "Did you mean 'mining.image_supports.encoder.library'?"),
        ("regularisers.sups.modality=questions", "Did you mean 'question'?"),
        ("preset=tiney", "Did you mean 'tiny'?"),
        ("seed=abc", "seed is 'abc', but should be a valid integer"),
        ("data.batch_size=2.5", "data.batch_size is 2.5"),
        ("data.batch_size=true", "data.batch_size is True"),
        ("regularisers.sups.lambda_c=-1", "greater than or equal to 0"),
        ("trainer.devices=many", "trainer.devices is 'many'"),
        ("trainer.precision=bf17", "trainer.precision is 'bf17'"),
        ("data=3", "data is a group of settings"),
        ("data=[1]", "wrong shape"),
        ("trainer.limit_val_batches=2", "never shrunk"),
        ("backbone.size.hidden_size=48", "backbone.pretrained=null"),
        ("backbone.type=my.Model", "cannot import 'my.Model'"),
        ("seed", "Write key=value"),
        ("seed=${nothing}", "nothing"),
        ("data.evaluate=[val", "Cannot read the override"),
    ],
)
def test_mistakes_fail_before_any_data_is_read(cli, cold_cache, override, message):
    status, _, error = cli("train", "gqa_lxmert_sups", override)
    assert status == 2
    assert message in error
    assert not cold_cache.exists()


def test_a_users_yaml_builds_on_parts_and_outranks_its_preset(tmp_path):
    (tmp_path / "slow.yaml").write_text("optimiser: {warmup: 0.5}")
    text = "parts: [gqa_lxmert_sups, slow.yaml]\r\npreset: toy\r\ndata:\r\n  batch_size: 8\r\n"
    (tmp_path / "mine.yaml").write_text(text, "utf-8-sig")
    config = load_experiment(tmp_path / "mine.yaml", ["regularisers.sups=null", "run_dir=007"]).config
    assert (config.name, config.data.batch_size, config.optimiser.warmup, config.run_dir) == ("mine", 8, 0.5, "007")
    assert config.data.toy
    assert config.regularisers == config.mining == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("parts: [gqa_lxmrt]", "Did you mean 'gqa_lxmert'"),
        ("parts: [mine.yaml]", "one of its own parts"),
        ("seed: 1\nseed: 2", "duplicate key"),
        ("data:\n\tname: gqa", "not valid YAML"),
        ("name:\u00a0mine\nseed: 1", "Line 2 is 'seed: 1'"),
        ("- seed", "key: value"),
        ("parts: [gqa]", "backbone must be set"),
    ],
)
def test_bad_yaml(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_experiment(tmp_path / "mine.yaml")


def test_settings_that_change_the_result_change_the_folder():
    def folder(*overrides):
        return load_experiment("gqa_lxmert_sups", overrides).run_dir()

    assert folder() == folder("trainer.devices=4", "data.num_workers=1", "wandb.mode=offline")
    others = [
        folder(override) for override in ("seed=1", "regularisers.sups.k_q=2", "data.root=x", "trainer.max_steps=9")
    ]
    assert len({folder(), *others}) == 5
