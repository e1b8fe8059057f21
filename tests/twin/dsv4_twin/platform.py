"""The least that vllm needs of a platform, for a release that has no vllm-ascend yet."""

from vllm.platforms.interface import Platform, PlatformEnum


class ScriptedPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"
    ray_device_key = "NPU"
    device_control_env_var = "ASCEND_RT_VISIBLE_DEVICES"

    @classmethod
    def get_device_name(cls, device_id=0):
        return "scripted"

    @classmethod
    def set_device(cls, device):
        pass

    @classmethod
    def is_pin_memory_available(cls):
        return False
