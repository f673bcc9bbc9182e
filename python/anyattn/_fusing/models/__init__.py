"""The fused form of each block, by the name of its class in diffusers."""

from anyattn._fusing.models import basic, flux, flux2, hunyuan_video, qwen_image, resnet, sd3, wan, z_image

RECIPES = {
    "BasicTransformerBlock": basic.BLOCK,
    "FluxTransformerBlock": flux.DOUBLE,
    "FluxSingleTransformerBlock": flux.SINGLE,
    "Flux2TransformerBlock": flux2.DOUBLE,
    "Flux2SingleTransformerBlock": flux2.SINGLE,
    "HunyuanVideoTransformerBlock": hunyuan_video.DOUBLE,
    "HunyuanVideoSingleTransformerBlock": hunyuan_video.SINGLE,
    "HunyuanVideoTokenReplaceTransformerBlock": hunyuan_video.REPLACING_DOUBLE,
    "HunyuanVideoTokenReplaceSingleTransformerBlock": hunyuan_video.REPLACING_SINGLE,
    "JointTransformerBlock": sd3.BLOCK,
    "QwenImageTransformerBlock": qwen_image.BLOCK,
    "ResnetBlock2D": resnet.BLOCK,
    "WanTransformerBlock": wan.BLOCK,
    "ZImageTransformerBlock": z_image.BLOCK,
}
