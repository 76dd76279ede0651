"""The C parts are optional: without a compiler, kvshm installs with their plain fallbacks."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            f"kvshm.transport.copy.{name}",
            [f"transport/copy/{name}.c"],
            extra_compile_args=["-O3", "-pthread"],
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,
        )
        for name in ("_copier", "_planner")
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
