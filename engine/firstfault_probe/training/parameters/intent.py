"""The words by which people's names and comments show that a part of a model is not meant to learn."""

# A part that is never trained.
UNTRAINED_WORDS = {
    *("pretrained", "frozen", "freeze", "fixed", "teacher", "target", "ema", "momentum", "reference", "ref", "prior"),
    *("random", "rand", "reservoir", "perceptual", "vgg"),
}
# One that is as often frozen as trained.
BACKBONE_WORDS = {"backbone", "base", "body", "trunk", "features", "extractor"}
FIXED_WORDS = UNTRAINED_WORDS | BACKBONE_WORDS
# One that is trained on top of a frozen one.
PARTIAL_WORDS = {"probe", "readout", "prompt", "prefix", "adapter", "adapters", "lora"}
