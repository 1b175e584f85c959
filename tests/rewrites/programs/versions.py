"""What older releases of torch lack. Only one torch is installed, so a project's pin is checked against its text."""

import re

_ARGUMENTS = r"(?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*"
FEATURES = [
    ((1, 10), "torch.autocast", r"torch\.autocast\("),
    ((1, 11), "mT", r"\.mT\b"),
    ((1, 12), "torch.amp.autocast", r"torch\.amp\.autocast\("),
    ((1, 12), "smallest_normal", r"\.smallest_normal\b"),
    ((2, 0), "SDPA", r"scaled_dot_product_attention"),
    ((2, 0), "torch.func", r"torch\.func\."),
    ((2, 0), "a device as a context", r"with torch\.device\("),
    ((2, 1), "SDPA's scale", rf"scaled_dot_product_attention\({_ARGUMENTS}\bscale="),
    ((2, 1), "load_state_dict's assign", r"assign=True"),
    ((2, 3), "torch.amp.GradScaler", r"torch\.amp\.GradScaler"),
    ((2, 3), "torch.nn.attention", r"torch\.nn\.attention"),
    ((2, 4), "autocast's state by device", r"is_autocast_available|get_autocast_dtype|is_autocast_enabled\([^)]"),
    ((2, 4), "RMSNorm", r"F\.rms_norm|nn\.RMSNorm"),
    ((2, 5), "enable_gqa", r"enable_gqa="),
]


def features_after(version, text):
    """What the text uses that this version of torch does not have."""
    text = re.sub(r"\bth\.", "torch.", text)
    return [name for added, name, pattern in FEATURES if added > version and re.search(pattern, text)]
