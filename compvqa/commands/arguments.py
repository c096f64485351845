"""The command line's arguments."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from compvqa import __version__

_FILE: dict[str, Any] = {"type": Path, "metavar": "FILE"}
_FILES: dict[str, Any] = {**_FILE, "nargs": "+"}


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="compvqa", description="Compositional generalisation in visual question answering.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, target: str = "") -> ArgumentParser:
        subparser = commands.add_parser(name, help=text, description=text)
        if target:
            subparser.add_argument("name", metavar=target)
        if target or name == "demo":
            subparser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
        return subparser

    command("list", "list the shipped experiments and sweeps")
    command("config", "check an experiment and print its resolved config", "NAME|FILE")
    data = command("data", "download a data set into data.root, resumably", "gqa|vqa2|vqacp2")
    data.add_argument("--only", nargs="+", choices=("questions", "features", "photos"))
    data.add_argument("--mirror", metavar="URL", help="a server that has the same archives under this URL")
    prepare = command("prepare", "fetch, convert and mine what an experiment needs", "NAME|FILE")
    network = prepare.add_mutually_exclusive_group()
    network.add_argument("--download-only", action="store_true", help="stop once training would need no network")
    network.add_argument("--no-download", action="store_true", help="fetch no data set")
    prepare.add_argument("--array", type=int, metavar="N", help="share the work among N jobs on the cluster")
    train = command("train", "train, then evaluate; the same command resumes", "NAME|FILE")
    sweep = command("sweep", "train a grid of variants and seeds, then compare it", "NAME|FILE")
    sweep.add_argument("--dry-run", action="store_true", help="check and list the runs")
    for submits in (prepare, train, sweep):
        submits.add_argument("--print-script", action="store_true", help="write and print the job, without submitting")
        submits.add_argument("--here", action="store_true", help="run on this machine even if a cluster is set")
    command("eval", "evaluate a finished run, or an experiment's initial weights", "RUN|NAME")
    ask = command("ask", "answer one question with a finished run")
    ask.add_argument("run", type=Path, metavar="RUN")
    ask.add_argument("image", metavar="IMAGE", help="a photo, or an image id from the run's features")
    ask.add_argument("question")
    ask.add_argument("--top", type=int, default=5, help="how many answers to print")
    ask.add_argument("--save", help="write the photo there, with each concept word's region", **_FILE)
    dashboard = command("dashboard", "create a sweep's comparison dashboard on W&B", "NAME|FILE")
    dashboard.add_argument("--dry-run", action="store_true", help="print the dashboard, without uploading")
    compare = command("compare", "compare finished runs; the first is the baseline")
    compare.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    compare.add_argument("--out", type=Path, metavar="DIR", help="write report.html, .md, .csv and .tex there")
    command("holdouts", "count the skills paper's 17 hold-outs in an experiment's data", "NAME|FILE")
    command("demo", "train and compare a baseline and both methods on the toy world")
    _add_scorers(command("score", "score anyone's predictions"))
    submission = command("submission", "write a file for an evaluation server, if the predictions are complete")
    submission.add_argument("server", choices=("gqa", "vqa"))
    submission.add_argument("--questions", required=True, help="all that the server asks", **_FILES)
    submission.add_argument("--predictions", required=True, **_FILES)
    submission.add_argument("--out", required=True, **_FILE)
    _add_builders(command("build-sps", "build substitution pairs from a GQA-style or VQA-style split"))
    return parser


def _add_scorers(score: ArgumentParser) -> None:
    benchmarks = score.add_subparsers(dest="benchmark", required=True)
    gqa = benchmarks.add_parser("gqa", help="GQA's official metrics")
    gqa.add_argument("--choices", help="for validity and plausibility", **_FILES)
    gqa.add_argument("--attentions", help="for grounding", **_FILE)
    gqa.add_argument("--scenes", help="scene graphs, for grounding", **_FILE)
    vqa = benchmarks.add_parser("vqa", help="VQA accuracy")
    rephrasings = benchmarks.add_parser("rephrasings", help="VQA-Rephrasings: ORI, REP and CS(k)")
    ood = benchmarks.add_parser("ood", help="GQA-OOD: head, tail and their gap")
    ood.add_argument("--truth", type=Path, nargs=2, required=True, metavar=("HEAD", "TAIL"))
    sps = benchmarks.add_parser("sps", help="accuracy and consistency on one substitution pair, or HM on three")
    for name in ("--truth", "--predictions"):
        sps.add_argument(
            name, required=True, help="A B, or those of word, visual entity and referent in turn", **_FILES
        )
    sps.add_argument("--correct", choices=("above_zero", "full", "soft"), default="above_zero", help="for VQA scores")
    for each in (gqa, vqa, rephrasings):
        each.add_argument("--truth", required=True, **_FILES)
    for each in (gqa, vqa, rephrasings, ood):
        each.add_argument("--predictions", required=True, **_FILE)
        each.add_argument("--partial", action="store_true", help="score only the questions that have a prediction")
    for each in (vqa, rephrasings, sps):
        each.add_argument("--rule", choices=("official", "legacy", "normalized"), default="official")
    for each in (gqa, vqa, rephrasings, ood, sps):
        each.add_argument("--json", action="store_true")


def _add_builders(build: ArgumentParser) -> None:
    kinds = build.add_subparsers(dest="kind", required=True)
    word = kinds.add_parser("word", help="synonyms from WordNet")
    word.add_argument("--vocabulary", default=[], help="the questions whose words a model knows", **_FILES)
    word.add_argument("--keep", nargs="+", default=[], metavar="WORD", help="words to leave alone")
    referent = kinds.add_parser("referent", help="descriptions from scene graphs")
    referent.add_argument("--hypernyms", help="a table of name and hypernym, which overrides WordNet", **_FILE)
    entity = kinds.add_parser("visual-entity", help="objects redrawn by GLIGEN")
    entity.add_argument("--photos", type=Path, required=True, metavar="FOLDER")
    entity.add_argument("--model", help="a GLIGEN inpainting pipeline: a hub name or a folder")
    entity.add_argument("--steps", type=int, default=50)
    for each in (word, referent, entity):
        each.add_argument("--questions", required=True, help="for VQA, with the annotations", **_FILES)
        each.add_argument("--out", type=Path, required=True, metavar="FOLDER")
    for each in (word, referent):
        each.add_argument("--wordnet", type=Path, metavar="FOLDER")
    for each in (referent, entity):
        each.add_argument("--scenes", required=True, help="scene graphs, or for redrawing also COCO instances", **_FILE)
