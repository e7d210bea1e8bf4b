_target_: monai.networks.nets.SegResNet
spatial_dims: 3
in_channels: ${data.channels}
out_channels: 1
init_filters: 8
blocks_down: [1, 1, 1]
blocks_up: [1, 1]
