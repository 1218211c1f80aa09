import pytest

from sbg.core.errors import UserError
from sbg.init.settings_file import save_settings
from sbg.settings import Settings, load_settings


@pytest.mark.parametrize(("line", "is_chosen"), [("", False), ('task = "predcls"', True)])
def test_a_task_left_to_the_checkpoint_stays_open(tmp_path, line, is_chosen):
    path = tmp_path / "sbg.toml"
    path.write_text(f'[model]\ncheckpoint = "model_final.pth"\n{line}')
    save_settings(load_settings(path).override("train", seed=1).override("model", label="mine"), path)
    assert ("task" in load_settings(path).model.model_fields_set) == is_chosen


def test_paths_follow_a_moved_project(tmp_path):
    old = tmp_path / "old"
    save_settings(Settings(data={"path": old / "data"}), old / "sbg.toml")
    new = old.rename(tmp_path / "new")
    settings = load_settings(new / "sbg.toml")
    assert (settings.data.path, settings.model.weights) == (new / "data", new / "model.safetensors")
    assert 'task = "predcls"' in (new / "sbg.toml").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 2", "newer sbg"),
        ("[model", "not TOML"),
        ("[model]\nname = 7", "model.name"),
        ("[train]\nlearning_rate = 0", "train.learning_rate"),
        ("[train]\niteration = 5", "train.iteration"),
    ],
)
def test_wrong_settings_are_refused_by_entry(tmp_path, text, message):
    (tmp_path / "sbg.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_settings(tmp_path / "sbg.toml")


def test_an_unknown_section_is_named():
    with pytest.raises(UserError, match="no section 'training'; choose one of data"):
        Settings().override("training", seed=1)
