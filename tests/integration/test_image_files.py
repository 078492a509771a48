"""Values, axes and geometry, from image files to draws."""

from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import tifffile
from conftest import fit

import twistflow
from twistflow.io.images.format import ImageFormat

OBLIQUE_AFFINE = nibabel.affines.from_matvec(
    nibabel.eulerangles.euler2mat(0.2, 0.1) @ np.diag([1.0, 2.0, 3.0]), [-30, 12, 7]
)
DOWNSAMPLING_AFFINE = nibabel.affines.from_matvec(2 * np.eye(3), [0.5] * 3)  # means of 2×2×2 cells


def save_nifti(path, values, affine=OBLIQUE_AFFINE, codes=None):
    image = nibabel.Nifti1Image(values.astype(np.float32), affine)
    if codes:
        orientations = nibabel.orientations
        transform = orientations.ornt_transform(
            orientations.io_orientation(affine), orientations.axcodes2ornt(codes)
        )
        image = image.as_reoriented(transform)
    image.header.set_xyzt_units("mm")
    image.header.set_sform(image.affine, "mni")
    Path(path).parent.mkdir(exist_ok=True)
    image.to_filename(path)


def make_blocky_pairs(rng, count, *grid):
    """y, and x on a grid twice as fine. Ramps make every flip and swap of the axes show."""
    ramps = [np.broadcast_to(index, grid) for index in np.indices(grid, sparse=True)]
    y = np.tensordot(rng.normal(2, 1, (count, len(grid))), ramps, 1) - 5
    x = np.kron(y, np.ones([2] * len(grid)))
    return rng.normal(x, 0.01).astype(np.float32), y.astype(np.float32)


def test_draws_have_each_volumes_orientation_and_affine(run, rng):
    x, y = make_blocky_pairs(rng, 34, 2, 3, 4)
    for i, codes in zip(range(34), ["RAS", "LPS", "SLA"] * 12, strict=False):
        kind = "" if i < 30 else "test-"
        affine = nibabel.affines.from_matvec(np.eye(3), [i, 0, 0]) @ OBLIQUE_AFFINE
        save_nifti(f"{kind}x/s{i}.nii.gz", x[i], affine, "RAS" if i == 0 else codes)
        save_nifti(
            f"{kind}y/s{i}.nii", y[i], affine @ DOWNSAMPLING_AFFINE, "PIR" if i == 0 else codes
        )
    run("fit x y --steps 0 --width 8 -o m.safetensors")
    run("sample m.safetensors test-y -n 3 -o d.nii.gz")
    for i in range(30, 34):
        truth, mean = nibabel.load(f"test-x/s{i}.nii.gz"), nibabel.load(f"d.s{i}.mean.nii.gz")
        assert mean.affine == pytest.approx(truth.affine, abs=1e-4)
        assert mean.get_fdata() == pytest.approx(truth.get_fdata(), abs=0.1)
    draws, sd = (nibabel.load(f"d.s33{word}.nii.gz") for word in ("", ".sd"))
    assert sd.get_fdata() == pytest.approx(draws.get_fdata().std(axis=3, ddof=1), rel=1e-4)
    assert (draws.header.get_xyzt_units()[0], draws.header["sform_code"]) == ("mm", 4)
    save_nifti("mask.nii", x[0] > 0, codes="LPS")
    assert "crps" in run("check m.safetensors test-x test-y --mask mask.nii --json").out


def test_slice_model_restores_a_volume(run, rng):
    x, y = make_blocky_pairs(rng, 85, 3, 4)
    fit(x[5:], y[5:], {"x_axes": "hw", "y_axes": "hw"}, steps=0).save("m.safetensors")
    save_nifti("y.nii", np.moveaxis(y[:5], 0, -1))
    run("sample m.safetensors y.nii -n 2 -o d.nii")
    mean = nibabel.load("d.mean.nii")
    assert mean.get_fdata() == pytest.approx(np.moveaxis(x[:5], 0, -1), abs=0.1)
    corners = (mean.affine @ [5.5, 7.5, 4.5, 1], OBLIQUE_AFFINE @ [2.5, 3.5, 4.5, 1])
    assert corners[0] == pytest.approx(corners[1], abs=1e-4)
    assert mean.header.get_zooms() == pytest.approx((0.5, 1, 3))

    run("sample m.safetensors y.nii -n 2 -o d.nii")
    save_nifti("d.sd.nii", y)
    assert "--force" in run("sample m.safetensors y.nii -n 2 -o d.nii", fails=True).err
    Path("y.nii").write_bytes(Path("y.nii").read_bytes()[:400])
    assert "y.nii cannot be read" in run("sample m.safetensors y.nii -o e.nii", fails=True).err


@pytest.mark.parametrize("output", ["d.tif", "d.ome.tif"])
def test_stack_of_counts_keeps_its_scale_and_voxel_size(run, rng, output):
    x, y = (
        np.rint(500 * side + 20_000).astype(np.uint16) for side in make_blocky_pairs(rng, 45, 5, 6)
    )

    def save_stack(name, values, size):
        metadata = {"axes": "ZYX", "unit": "micron", "spacing": 1.5}
        tifffile.imwrite(
            name, values, imagej=True, resolution=(1 / size, 0.5 / size), metadata=metadata
        )

    for name, values, size in (
        ("x.tif", x[5:], 0.1),
        ("y.tif", y[5:], 0.2),
        ("new.tif", y[:5], 0.3),
    ):
        save_stack(name, values, size)
    run("fit x.tif y.tif --steps 0 --width 8 -o m.safetensors")
    for _ in range(2):  # the second run replaces the first's files
        run(f"sample m.safetensors new.tif -n 3 -o {output}")
    with tifffile.TiffFile(output) as draws:
        assert (draws.series[0].axes, draws.series[0].shape) == ("TZYX", (3, 5, 10, 12))
        assert draws.pages.first.resolution == pytest.approx((1 / 0.15, 1 / 0.3))
        assert draws.is_ome == ("ome" in output)
    mean = ImageFormat().read(Path(output.replace("d.", "d.mean.")))
    assert mean.values[0, 0] == pytest.approx(x[:5], abs=40)
    assert (*mean.geometry.voxel_size, mean.geometry.unit) == pytest.approx((1.5, 0.3, 0.15, "um"))


def test_fit_on_clean_images_with_poisson_noise(run, rng):
    Path("camera.py").write_text(
        "import torch\ndef binned(x):\n    return torch.nn.functional.avg_pool2d(1e4 * x, 2)\n"
    )
    x = 0.5 + make_blocky_pairs(rng, 60, 4, 4)[0] / 50
    counts = rng.poisson(1e4 * x[:2, ::2, ::2])
    for name, values, size in (
        ("x", 65535 * x[10:], 0.1),
        ("new", 65535 * x[:10], 0.1),
        ("scan", counts, 0.2),
    ):
        options = {"resolution": (1 / size,) * 2, "metadata": {"axes": "ZYX", "unit": "um"}}
        tifffile.imwrite(f"{name}.tif", values.astype(np.uint16), imagej=True, **options)
    camera = "--operator camera:binned"
    fit_line = f"fit x.tif {camera} --noise poisson --steps 0 --width 8 -o m.safetensors"
    assert "--range" in run(fit_line, fails=True).err
    run(f"{fit_line} --range 0 1")
    run(f"sample m.safetensors scan.tif {camera} -n 8 -o d.tif")
    mean = ImageFormat().read(Path("d.mean.tif"))
    assert mean.values.mean() / 65535 == pytest.approx(x[:2].mean(), abs=0.02)
    assert mean.geometry.voxel_size[1:] == pytest.approx([0.1, 0.1])
    assert "Verdict" in run(f"check m.safetensors new.tif {camera}").out
    assert "given to fit" in run(f"check m.safetensors x.tif {camera}", fails=True).err


def test_scaled_and_unscaled_images_cannot_be_mixed(run, rng):
    Path("mixed").mkdir()
    for number in range(30):
        tifffile.imwrite(f"mixed/{number}.tif", rng.normal(500, 90, (6, 6)).astype(np.float32))
    run("simulate images mixed -o pairs.h5")
    with h5py.File("pairs.h5") as pairs:
        assert np.array_equal(pairs["x"][3, 0], tifffile.imread("mixed/3.tif"))
    run("fit mixed mixed --low 0 --high 2000 --steps 0 --width 8 -o m.safetensors")
    tifffile.imwrite("mixed/7.tif", np.ones((6, 6), np.uint16))
    assert "same data type" in run("fit mixed mixed -o n.safetensors", fails=True).err
    assert "--range 0 65535" in run("sample m.safetensors mixed/7.tif -o d.tif", fails=True).err
    assert "value_range" not in twistflow.load("m.safetensors").problem
