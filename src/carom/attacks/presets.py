"""Names that stand for whole attacks."""

_SHARED = "Clip-SGM(gamma=0.7,first=true,optional=true)-Soften-Damp-Rival"
# With more gradients to average over, the copies can be rougher.
_ROUGHER = "angle=20,zoom=0.35,noise=0.45"

# A fifth of the copies stay plain. Without them, a model that was not trained on warped images is only weakly attacked.
PRESETS = {
    "fast": f"Rescue-MLFF(q=5,stride=2)-Temper-Jitter(n=1,p=0.8)-{_SHARED}",
    "strong": f"Repeat(n=4)-Rescue-MLFF(q=5,stride=1.25)-Temper-Jitter(n=1,p=0.8,{_ROUGHER})-{_SHARED}",
    "max": f"Repeat(n=10)-Rescue-MLFF(q=5)-Temper-Jitter(n=2,p=0.8,{_ROUGHER})-{_SHARED}",
}

# The rows of the NGI paper's Tables 6 and 7.
ABLATIONS = {
    "Baseline": "SI-TI-DIM",
    "w/ EB": "NGI(branches=clean)-SI-TI-DIM",
    "w/ MM": "NGI(k=0,branches=mask)-SI-TI-DIM",
    "w/ EB, MM": "NGI-SI-TI-DIM",
    "EB+multi-way (Clean)": "NGI(branches=clean+clean)-SI-TI-DIM",
    "EB+multi-way (DI)": "NGI(branches=clean+di)-SI-TI-DIM",
    "EB+multi-way (MaskProcess)": "NGI-SI-TI-DIM",
}

# Names that stored run folders and study files may hold: each one's part today, and the arguments that it had.
FORMER_NAMES = {"smooth": ("Soften", {"limit": "none", "only_relu": "true"})}
