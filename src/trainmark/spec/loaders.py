"""The names of the loaders."""

SHARED = "trainmark"
FRAMEWORK = "framework"
DALI_CPU, DALI_GPU = "dali-cpu", "dali-gpu"
LOADERS = (SHARED, FRAMEWORK, DALI_CPU, DALI_GPU)
