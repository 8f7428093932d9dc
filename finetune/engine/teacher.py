"""Validates the teacher model for knowledge distillation."""

from finetune.core.config.sections import DistillationArgs
from finetune.core.errors import UserError
from finetune.data.tokenization import Tokenizer, load_tokenizer
from finetune.engine.model_source import ModelSource


def validate_teacher(
    args: DistillationArgs, teacher: ModelSource, student: ModelSource, tokenizer: Tokenizer
) -> None:
    """Raise `UserError` if `teacher` is incompatible with the student's `tokenizer` or the loss."""
    prefix = f"knowledge_distillation: the teacher {teacher.name}"
    teacher_config = teacher.config
    student_config = student.config
    if load_tokenizer(teacher.tokenizer_directory).list_vocabulary() != tokenizer.list_vocabulary():
        raise UserError(
            f"{prefix} has another tokenizer than the student. Choose a teacher from the student's "
            "model family."
        )
    if teacher_config.vocab_size < tokenizer.extended_vocab_size:
        raise UserError(
            f"{prefix} has vocab_size={teacher_config.vocab_size}, but new_tokens requires "
            f"{tokenizer.extended_vocab_size}. Train the teacher with the same new_tokens first."
        )
    teacher_shape = (teacher_config.n_layers, teacher_config.dim)
    student_shape = (student_config.n_layers, student_config.dim)
    if args.hardness_squarehead and teacher_shape != student_shape:
        raise UserError(
            f"{prefix} has {teacher_config.n_layers} blocks of hidden size {teacher_config.dim}, "
            f"but the student has {student_config.n_layers} of hidden size {student_config.dim}. "
            "The SquareHead loss compares the outputs of corresponding blocks. Set "
            "hardness_squarehead to 0, and hardness_kldiv to 1."
        )
