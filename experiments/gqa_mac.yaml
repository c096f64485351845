# MAC trained from scratch on GQA's balanced train split.
#   make data NAME=gqa && make exp NAME=gqa_mac
# It reads the features in data.root. MAC was published on GQA's own objects: to insist on them, put them there and
# add data.features.extractor=gqa-objects.
parts: [gqa, mac]
