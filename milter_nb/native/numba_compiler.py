"""Faster compilation than Numba's default pipeline gives.

It uses Numba's private names, so it is imported only for a Numba release that it was tested with.
"""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import numba
from numba.core import compiler, itanium_mangler, typed_passes, types, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

# These passes serve closures, `with`, array expressions, `literal_unroll` and inlining of Numba's IR.
_UNUSED_PASSES = (
    untyped_passes.WithLifting,
    untyped_passes.InlineClosureLikes,
    untyped_passes.MakeFunctionToJitFunction,
    untyped_passes.InlineInlinables,
    untyped_passes.FindLiterallyCalls,
    untyped_passes.LiteralUnroll,
    untyped_passes.LiteralPropagationSubPipelinePass,
    typed_passes.NopythonRewrites,
)


class _HelperLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Skips optimization and code generation, which Numba would repeat for each caller of a helper.

    Only kernels are executed, and doing both once per kernel compiles several times as fast.
    """

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True


class _KernelLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Links in each helper once. Numba would copy it into every caller, using 300 MB for one kernel."""

    def finalize(self) -> None:
        callees_first: dict[Any, None] = {}

        def visit_library(library: Any) -> None:
            if library not in callees_first:
                for callee in library._linking_libraries if isinstance(library, _HelperLibrary) else ():
                    visit_library(callee)
                callees_first[library] = None

        for library in self._linking_libraries:
            visit_library(library)
        # The linker drops functions that are not referenced yet, so link callers first.
        self._linking_libraries: list[Any] = [*reversed(callees_first)]
        super().finalize()


class _ReducedCompiler(Compiler):  # type: ignore[misc]
    """Omits _UNUSED_PASSES for this package's functions. Numba's own functions may need them."""

    def define_pipelines(self) -> Any:
        [pipeline] = super().define_pipelines()
        if not self.state.func_id.modname.startswith("numba."):
            pipeline.passes = [entry for entry in pipeline.passes if entry[0] not in _UNUSED_PASSES]
        return [pipeline]


class _KernelCompiler(_ReducedCompiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.library = _KernelLibrary(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class _HelperCompiler(_ReducedCompiler):
    # Numba would compile a helper again for callers that are inlined.
    _compiled: ClassVar[dict[tuple[Any, ...], Any]] = {}

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        key = (function, *self.state.args)
        if key not in self._compiled:
            context = self.state.targetctx = copy.copy(self.state.targetctx)
            context.get_executable = lambda *_: [].append  # Numba needs only a unique builtin as a key.
            self.state.library = _HelperLibrary(context.codegen(), function.__qualname__)
            self._compiled[key] = super().compile_extra(function)
        return self._compiled[key]._replace(metadata={})


# Kernels allocate nothing, and Numba's reference counting would cost more than the small helpers themselves.
_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True}
KERNEL_OPTIONS = _OPTIONS | {"pipeline_class": _KernelCompiler}
HELPER_OPTIONS = _OPTIONS | {"pipeline_class": _HelperCompiler}


def patch_numba() -> None:
    """Remove repeated work from Numba. The patches are global, so only a compiler process applies them."""
    resolve_call, compile_function = types.Function.get_call_type, compiler.compile_extra
    call_signatures: dict[tuple[Any, ...], Any] = {}

    def resolve_call_once(function: Any, context: Any, args: Any, keywords: Any) -> Any:
        # Numba would try every template of an operator again for each use, in each round of inference.
        key = (function, tuple(args), *dict(keywords).items())
        if call_signatures.get(key) is None:
            call_signatures[key] = resolve_call(function, context, args, keywords)
        return call_signatures[key]

    def compile_builtin_as_helper(*args: Any, pipeline_class: Any = Compiler, **options: Any) -> Any:
        # Numba would optimize and emit its `min`, `max` and `int` separately for each signature.
        if pipeline_class is Compiler and "flags" in options and options["flags"].no_cpython_wrapper:
            pipeline_class = _HelperCompiler
        return compile_function(*args, pipeline_class=pipeline_class, **options)

    types.Function.get_call_type = resolve_call_once  # type: ignore[method-assign, assignment]
    compiler.compile_extra = compile_builtin_as_helper
    itanium_mangler._escape_string = cache(itanium_mangler._escape_string)
    # Each pass formats the argument types.
    types.Record.__repr__ = cache(types.Record.__repr__)  # type: ignore[method-assign]


def define_constant(get_array: Callable[[], Any]) -> Callable[..., Any]:
    """Return the definition of an intrinsic that evaluates to a read-only copy of `get_array()`."""

    def define_intrinsic(_: Any) -> Any:
        array_type = numba.typeof(get_array()).copy(readonly=True)
        return array_type(), lambda context, builder, *_: context.make_constant_array(
            builder, array_type, get_array()
        )

    return define_intrinsic
