# Pre-trained LXMERT with its published GQA recipe.
backbone:
  type: lxmert
  pretrained:
    weights: unc-nlp/lxmert-base-uncased
    answers: https://raw.githubusercontent.com/airsplay/lxmert/master/data/lxmert/all_ans.json
    extractor: bottom-up-36
    colour_order: BGR
    seen: [gqa/train, gqa/val, vqa2/train, vqa2/val, vqacp2/train, vqacp2/test]
data:
  batch_size: 32
optimiser:
  lr: 1e-5
  eps: 1e-6
  weight_decay: 0.01
  bias_correction: false
  schedule: linear
  warmup: 0.1
trainer:
  max_epochs: 4
  gradient_clip_val: 5.0

presets:
  tiny:
    backbone:
      pretrained: null
      size:
        hidden_size: 96
        num_attention_heads: 4
        intermediate_size: 192
        l_layers: 1
        r_layers: 1
        x_layers: 2
        initializer_range: 0.05
    optimiser: {lr: 1e-3, betas: [0.9, 0.98], bias_correction: true}
    trainer: {max_epochs: 6}
  toy:
    backbone:
      tokeniser: vocab.txt
      dropout: 0.0
      size: {hidden_size: 64, intermediate_size: 64, l_layers: 0, r_layers: 0, initializer_range: 0.1}
    optimiser: {lr: 3e-3}
    trainer: {max_epochs: 4}
