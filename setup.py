"""The C copier is optional: without a compiler, kvshm installs with its plain fallback."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "kvshm.transport._copier",
            ["transport/_copier.c"],
            extra_compile_args=["-O3", "-pthread"],
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
