"""Maps the top-level folders under the one import name `offrl`."""

from setuptools import find_packages, setup

FOLDERS = ["data", "nets", "envs", "algos", "runtime", "experiments"]
ROOTS = {"offrl": "api"} | {f"offrl.{folder}": folder for folder in FOLDERS}

setup(
    package_dir=ROOTS,
    packages=[*ROOTS, *(f"{name}.{inner}" for name, folder in ROOTS.items() for inner in find_packages(folder))],
    package_data={
        "offrl": ["py.typed"],
        "offrl.experiments.benchmarks": ["*.csv"],
        "offrl.runtime.suite": ["policies/*/*/*"],
    },
    install_requires=[
        "absl-py>=2.5",
        "chex>=0.1.92",
        "distrax>=0.1.9",
        "etils[epath]>=1.15",
        "filelock>=4.7",
        "flax>=0.12.12",
        "flatbuffers>=26",  # for jax.export
        "gymnasium>=1.4",
        "h5py>=3.16",
        "jax>=0.12.2",
        "lightgbm>=4.7",
        "matplotlib>=3.11",
        "minari[arrow,hdf5,hf]>=0.6",
        "ml-collections>=1.1",
        "numpy>=2.6",
        "optax>=0.2.9",
        "orbax-checkpoint>=0.12.13",
        "pandas>=3.1",
        "pillow>=13",  # minari's storages import it without declaring it
        "pooch>=1.9",
        "psutil>=7.2",
        "pyarrow>=27",
        "python-calamine>=0.12",
        "scipy>=1.18",
        "tensorboardX>=2.6",
        "tqdm>=4.70",
    ],
    extras_require={
        "mujoco": ["gymnasium[mujoco]"],
        "box2d": ["gymnasium[box2d]"],
        "antmaze": ["gymnasium-robotics>=1.4"],
        "pgx": ["pgx>=2.6"],
        "onnx": ["onnx>=1.24", "onnxruntime>=1.32"],
        "video": ["av>=19.2"],
        "s3": ["s3fs>=2027.1"],
        "slurm": ["submitit>=1.5"],
        "wandb": ["wandb>=0.32"],
        "cuda": ["jax[cuda13]"],
        "tpu": ["jax[tpu]"],
        "dev": [
            "build",
            "flask-cors",  # for moto's server
            "furo",
            "gcp-storage-emulator",
            "hypothesis",
            "import-linter",
            "ipykernel",
            "moto[s3]",
            "mypy",
            "myst-parser",
            "nbclient",
            "pytest",
            "pytest-xdist",
            "ruff",
            "s3fs",
            "sphinx",
            "submitit",
            "xlsxwriter",
        ],
    },
)
