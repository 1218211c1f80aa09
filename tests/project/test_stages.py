"""What docs/contributing/architecture.md says about adding a setting or a stage is true."""

from dataclasses import replace
from pathlib import Path

from sbg.cache_schema import Lineage
from sbg.project.inputs import cached_split
from sbg.project.lineages import record
from sbg.project.output import Output
from sbg.project.stages import MODEL, STAGES, Stage
from sbg.run import MAKERS
from support.settings import edit_settings
from tests.project.album import saved_split


def test_a_listed_setting_is_checked_and_older_outputs_have_its_default(album, sbg, refused, monkeypatch):
    model = replace(MODEL, settings=(*MODEL.settings, "extract.batch_size"))
    monkeypatch.setattr("sbg.project.check.STAGES", [model if stage is MODEL else stage for stage in STAGES])
    sbg("eval", "--no-report")
    edit_settings({"extract.batch_size": 3})
    assert "model.safetensors is out of date: extract.batch_size" in refused("eval")


def test_run_makes_a_new_stage_when_it_is_missing_or_out_of_date(album, sbg, monkeypatch):
    file, made = Path("count.json"), []

    def find(project):
        yield Output(
            str(file), ("run",), Lineage.model_validate_json(file.read_text()) if file.exists() else None
        )

    def make(request):
        made.append(file.write_text(record(request.project, stage).model_dump_json()))

    stage = Stage(
        find,
        settings=["extract.batch_size"],
        inputs=lambda project, _: [cached_split(project, "test")],
        is_costly=False,
    )
    monkeypatch.setitem(MAKERS, stage, make)
    monkeypatch.setattr("sbg.run.STAGES", (*STAGES, stage))
    for edit, count in [
        (lambda: None, 1),
        (lambda: None, 1),
        (lambda: edit_settings({"extract.batch_size": 3}), 2),
        (lambda: album.put(saved_split()["test"][0], paint=999), 3),
    ]:
        edit()
        sbg("run", "--force")
        assert len(made) == count
