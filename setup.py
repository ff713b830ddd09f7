"""Maps the top-level folders under the one import name `offrl`."""

from setuptools import find_packages, setup

FOLDERS = ["data", "nets", "envs", "algos", "runtime", "experiments"]
ROOTS = {"offrl": "api"} | {f"offrl.{folder}": folder for folder in FOLDERS}

setup(
    package_dir=ROOTS,
    packages=[*ROOTS, *(f"{name}.{inner}" for name, folder in ROOTS.items() for inner in find_packages(folder))],
    package_data={"offrl": ["py.typed"]},
    install_requires=[
        "absl-py>=2.1",
        "chex>=0.1.90",
        "distrax>=0.1.9,<0.2",
        "filelock>=3.13",
        "flax>=0.12.8,<0.13",
        "flatbuffers>=24",  # for jax.export
        "gymnasium>=1.2.2,<2",
        "h5py>=3.11",
        "jax>=0.10.2,<0.13",
        "matplotlib>=3.9",
        "minari[arrow,hdf5,hf]>=0.6,<0.7",
        "ml-collections>=1.1",
        "numpy>=2.0",
        "optax>=0.2.6",
        "orbax-checkpoint>=0.11.30,<0.13",
        "pandas>=2.2",
        "pillow>=10",  # minari's storages import it without declaring it
        "psutil>=6",
        "pyarrow>=17",
        "scipy>=1.13",
        "tensorboardX>=2.6",
        "tqdm>=4.66",
    ],
    extras_require={
        "mujoco": ["gymnasium[mujoco]"],
        "box2d": ["gymnasium[box2d]"],
        "antmaze": ["gymnasium-robotics>=1.3"],
        "gymnax": ["gymnax>=1.1,<2"],
        # jax2onnx imports flax.nnx, which fails on newer JAX, and it caps Orbax.
        "onnx": ["jax2onnx>=0.20,<0.21", "jax>=0.10.2,<0.11", "onnxruntime>=1.32", "orbax-checkpoint<0.11.37"],
        "slurm": ["submitit>=1.5"],
        "wandb": ["wandb>=0.18"],
        "cuda": ["jax[cuda13]"],
        "tpu": ["jax[tpu]"],
        "dev": ["build", "hypothesis", "ipykernel", "mypy", "nbclient", "pytest", "pytest-xdist", "ruff", "submitit"],
    },
)
