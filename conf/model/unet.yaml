_target_: monai.networks.nets.UNet
spatial_dims: 3
in_channels: ${data.channels}
out_channels: 1
channels: [8, 16, 32]
strides: [2, 2]
