"""The conversion of an operator's model package from format 1."""

import io
import json
import zipfile

import numpy as np
import pytest

from fedgame_cli.commands.coordinator.models import RecipeName, choose_package
from fedgame_edge import InputError
from fedgame_edge.model.onnx_session import Model, OnnxSession, build_personal_vector
from fedgame_edge.model.package import Package, read_archive_file
from fedgame_edge.storage.migrations.model_packages import load_package
from fedgame_edge.timeseries.calendar import Calendar
from fedgame_edge.training.trainer import Learner
from tests.support.live_fleet import simulate_recent_load
from tests.support.releases import CONVERTED_PACKAGE_ID, load_converted_package, unpack_format_1


@pytest.fixture(scope="module")
def package_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-1")
    unpack_format_1(directory)
    return directory / "own.fgm"


def test_package_file_is_converted_once_and_always_to_the_same_id(package_path):
    package = choose_package(package_path, RecipeName.edge, 900)
    assert (package.manifest.format, package.id.hex()) == (2, CONVERTED_PACKAGE_ID)
    assert load_package(package.data).data == package.data


@pytest.mark.parametrize("holiday", np.eye(3, dtype=np.float32))
def test_converted_package_and_its_export_match_the_original_outputs(package_path, holiday):
    model = Model(load_converted_package())
    inputs = model.create_example_batch() | {"holiday": holiday[None]}
    inputs["load_kw"] = np.random.default_rng(0).random(inputs["load_kw"].shape, np.float32)
    original_inputs = inputs | {"holiday": holiday[None, :-1]}
    original = OnnxSession(read_archive_file(package_path.read_bytes(), "forecast.onnx")).run_with_output_names(
        original_inputs
    )
    assert np.array_equal(model.encode_inputs(inputs).features, original["features"])

    learner = Learner(model, Calendar())
    learner.state.candidate = model.package.weights + np.float32(0.01)
    expected_kw = model.run_head(build_personal_vector(learner.state.candidate, 1), inputs | original)
    assert not np.allclose(expected_kw, original["quantiles_kw"])
    np.testing.assert_allclose(OnnxSession(learner.export_onnx()).run_graph(original_inputs)[0], expected_kw, rtol=1e-5)


def test_five_minute_model_without_a_mean_forecasts_its_whole_horizon():
    class QuantileModel(Model):
        def run_head(self, personal, batch):
            return super().run_head(personal, batch)[..., :3]

        def encode_inputs(self, inputs):
            return super().encode_inputs(inputs)._replace(days_kw=None)

    model, history = QuantileModel(Package.load_shipped(300)), simulate_recent_load(1, 14)
    mean_kw = Learner(model, Calendar()).predict_load(history, np.array([history.end_s])).mean_kw
    assert mean_kw.shape == (1, model.manifest.horizon) and np.isfinite(mean_kw).all()


@pytest.mark.parametrize(
    ("name", "content"),
    [("forecast.onnx", b"junk"), ("forecast.onnx", b"\x38\x01"), ("manifest.json", json.dumps({"format": 1}))],
)
def test_corrupt_package_is_refused(package_path, name, content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(package_path) as source, zipfile.ZipFile(buffer, "w") as target:
        for each in source.namelist():
            target.writestr(each, content if each == name else source.read(each))
    with pytest.raises(InputError, match="unusable model package"):
        load_package(buffer.getvalue())
