"""LLVM's optimiser and targets."""

from functools import cache

lazy from llvmlite import binding


@cache
def target_machine(triple: str, processor: str, features: str) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(triple).create_target_machine(processor, features)


def optimised(source: str, machine: binding.TargetMachine) -> binding.ModuleRef:
    parsed = binding.parse_assembly(source)
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    # The code is vectorised and unrolled as it is written.
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = False
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(parsed, builder)
    return parsed
