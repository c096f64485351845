# MAC with SUPS on GQA.
#   make data NAME=gqa && make exp NAME=gqa_mac_sups
parts: [gqa_mac, sups]
