import argparse

import pytest

from t5x_te.benchmarks import predict


@pytest.mark.slow
def test_every_contender_runs_and_predicts_the_same(mnli_data):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    parser = argparse.ArgumentParser()
    predict.add_arguments(parser)
    flags = [f"--mnli={mnli_data}", "--mnli_examples=3", "--cases=mnli", "--batch_size=2", "--repeats=1"]
    report = predict.run(parser.parse_args(flags))
    assert len(report.timings) == 4
    assert report.figures[3].value == 100


@pytest.mark.slow
def test_the_beam_case_runs_alone_and_predicts_as_transformers(squad_data):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    parser = argparse.ArgumentParser()
    predict.add_arguments(parser)
    report = predict.run(
        parser.parse_args([f"--squad={squad_data}", "--cases=beam", "--beam_examples=2", "--repeats=1"])
    )
    assert [timing.name.partition(": ")[2] for timing in report.timings] == [predict.OURS, predict.SORTED]
    assert report.figures[1].value == 100
