# mPLUG-base fine-tuned on the photos of GQA's balanced train split.
#   make data NAME=gqa && make exp NAME=gqa_mplug
parts: [gqa, mplug]
