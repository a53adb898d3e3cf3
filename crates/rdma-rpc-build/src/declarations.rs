//! Listing what a file declares.

use prost_types::{DescriptorProto, EnumDescriptorProto, FileDescriptorProto};

/// A path as in `SourceCodeInfo`, and the name that is declared there. A path alternates between
/// a field's number in `descriptor.proto` and an index into that field.
pub(crate) type Declaration<'a> = (Vec<i32>, &'a str);

/// Every message, field, oneof, enum, value, service and method of `file`.
pub(crate) fn of(file: &FileDescriptorProto) -> Vec<Declaration<'_>> {
    let mut all = Vec::new();
    all.extend(under(&[], 4, &file.message_type).flat_map(of_message));
    all.extend(under(&[], 5, &file.enum_type).flat_map(of_enum));
    for (path, service) in under(&[], 6, &file.service) {
        all.extend(under(&path, 2, &service.method).map(|(path, method)| (path, method.name())));
        all.push((path, service.name()));
    }
    all
}

fn of_message((path, message): (Vec<i32>, &DescriptorProto)) -> Vec<Declaration<'_>> {
    let mut all = Vec::new();
    all.extend(under(&path, 2, &message.field).map(|(path, field)| (path, field.name())));
    all.extend(under(&path, 3, &message.nested_type).flat_map(of_message));
    all.extend(under(&path, 4, &message.enum_type).flat_map(of_enum));
    all.extend(under(&path, 8, &message.oneof_decl).map(|(path, oneof)| (path, oneof.name())));
    all.push((path, message.name()));
    all
}

fn of_enum((path, declared): (Vec<i32>, &EnumDescriptorProto)) -> Vec<Declaration<'_>> {
    let values = under(&path, 2, &declared.value).map(|(path, value)| (path, value.name()));
    let mut all = Vec::from_iter(values);
    all.push((path, declared.name()));
    all
}

fn under<'a, T>(
    parent: &[i32],
    field: i32,
    items: &'a [T],
) -> impl Iterator<Item = (Vec<i32>, &'a T)> {
    (items.iter().zip(0..)).map(move |(item, index)| ([parent, &[field, index]].concat(), item))
}
