//! Reads the image tags of "CVAT for images 1.1": `<image name="…"><tag label="…"/></image>`.

use quick_xml::events::{BytesStart, Event};
use quick_xml::{Reader, XmlVersion};

use super::{Cells, VALUE_SEPARATOR};

/// Returns a header and one row for each image, or no rows if `bytes` tags no image.
pub fn parse_cvat(bytes: &[u8]) -> Result<Cells, String> {
    parse_tags(bytes).map_err(|error| format!("invalid XML: {error}"))
}

fn parse_tags(bytes: &[u8]) -> Result<Cells, quick_xml::Error> {
    let read_attribute = |element: &BytesStart, name: &str| {
        let attribute = element.try_get_attribute(name)?;
        let value = attribute
            .map(|attribute| attribute.normalized_value(XmlVersion::Implicit1_0))
            .transpose()?;
        Ok::<_, quick_xml::Error>(value.unwrap_or_default().into_owned())
    };
    let mut reader = Reader::from_reader(bytes);
    let mut images = Vec::<(String, Vec<String>)>::new();
    loop {
        let element = match reader.read_event()? {
            Event::Start(element) | Event::Empty(element) => element,
            Event::Eof => break,
            _ => continue,
        };
        match (element.name().as_ref(), images.last_mut()) {
            ("image", _) => images.push((read_attribute(&element, "name")?, Vec::new())),
            ("tag", Some((_, labels))) => labels.push(read_attribute(&element, "label")?),
            _ => {}
        }
    }
    if images.iter().all(|(_, labels)| labels.is_empty()) {
        return Ok(Cells::new());
    }
    let rows = images.into_iter().map(|(name, labels)| vec![name, labels.join(VALUE_SEPARATOR)]);
    Ok([vec!["image".into(), "label".into()]].into_iter().chain(rows).collect())
}
