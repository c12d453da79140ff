//! Rewrites the parts of a workbook that calamine would not read as a spreadsheet shows them.

use std::borrow::Cow;
use std::io::{BufRead, BufReader, BufWriter, Cursor, Read, Seek, SeekFrom, Write};

use quick_xml::events::{BytesStart, Event};
use quick_xml::{Reader, Writer, XmlVersion};
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

type Archive<'a> = ZipArchive<Cursor<&'a [u8]>>;

/// calamine takes any format with a `d` or an `s` for a date's, so that 500 shown as `0 USD` would
/// be a day in 1901. Such formats become plain ones.
pub fn xlsx(bytes: &[u8]) -> anyhow::Result<Cow<'_, [u8]>> {
    const STYLES: &str = "xl/styles.xml";
    let mut archive = ZipArchive::new(Cursor::new(bytes))?;
    let Some(index) = archive.index_for_name(STYLES) else {
        return Ok(bytes.into());
    };
    // Few workbooks have one, and a copy of a large one takes memory.
    let styles = BufReader::new(archive.by_index(index)?);
    if !plain_formats(styles, std::io::sink())? {
        return Ok(bytes.into());
    }
    let rewrite = |from: &mut dyn BufRead, to: &mut dyn Write| plain_formats(from, to).map(drop);
    with_part(archive, STYLES, rewrite).map(Cow::Owned)
}

/// As `xlsx`, for Excel 97 and later. Each such format is overwritten with as many zeros.
pub fn xls(bytes: &mut [u8]) -> anyhow::Result<()> {
    const END_OF_GLOBALS: u16 = 0x000a;
    const FORMAT: u16 = 0x041e;
    let mut file = cfb::CompoundFile::open(Cursor::new(bytes))?;
    let mut stream = file.open_stream("Workbook")?;
    loop {
        let mut head = [0; 4];
        stream.read_exact(&mut head)?;
        let mut body = vec![0; u16::from_le_bytes([head[2], head[3]]).into()];
        stream.read_exact(&mut body)?;
        match (u16::from_le_bytes([head[0], head[1]]), &body[..]) {
            (END_OF_GLOBALS, _) => return Ok(stream.flush()?),
            // After the format's number and length, a flag says whether its text is UTF-16.
            (FORMAT, [_, _, _, _, flags, text @ ..]) => {
                let (encoding, zero) = match flags & 1 {
                    0 => (encoding_rs::WINDOWS_1252, &b"0"[..]),
                    _ => (encoding_rs::UTF_16LE, &b"0\0"[..]),
                };
                if is_number_with_unit(&encoding.decode_without_bom_handling(text).0) {
                    stream.seek(SeekFrom::Current(-(text.len() as i64)))?;
                    stream.write_all(&zero.repeat(text.len())[..text.len()])?;
                }
            }
            _ => {}
        }
    }
}

/// Leaves in each cell only the text that it shows.
pub fn ods(bytes: &[u8]) -> anyhow::Result<Vec<u8>> {
    let archive = ZipArchive::new(Cursor::new(bytes))?;
    with_part(archive, "content.xml", plain_cells)
}

/// A copy of the archive in which one part is rewritten.
fn with_part(
    mut archive: Archive,
    name: &str,
    rewrite: impl Fn(&mut dyn BufRead, &mut dyn Write) -> anyhow::Result<()>,
) -> anyhow::Result<Vec<u8>> {
    let mut copy = ZipWriter::new(Cursor::new(Vec::new()));
    let chosen = archive.index_for_name(name);
    for index in 0..archive.len() {
        if Some(index) == chosen {
            copy.start_file(
                name,
                SimpleFileOptions::default().compression_level(Some(1)),
            )?;
            let mut out = BufWriter::new(&mut copy);
            rewrite(&mut BufReader::new(archive.by_index(index)?), &mut out)?;
            out.flush()?;
        } else {
            copy.raw_copy_file(archive.by_index_raw(index)?)?;
        }
    }
    // Copied, since the spare room would count towards the memory limit.
    Ok(copy.finish()?.into_inner().to_vec())
}

/// Returns whether it has changed any.
fn plain_formats(from: impl BufRead, to: impl Write) -> anyhow::Result<bool> {
    const CODE: &str = "formatCode";
    let (mut reader, mut writer) = (Reader::from_reader(from), Writer::new(to));
    let (mut buffer, mut has_changed) = (Vec::new(), false);
    loop {
        buffer.clear();
        let mut event = reader.read_event_into(&mut buffer)?;
        if let Event::Start(tag) | Event::Empty(tag) = &mut event
            && let Some(code) = tag.try_get_attribute(CODE)?
            && is_number_with_unit(&code.normalized_value(XmlVersion::Implicit1_0)?)
        {
            *tag = with_only(tag, "numFmtId")?;
            tag.push_attribute((CODE, "0"));
            has_changed = true;
        }
        match event {
            Event::Eof => return Ok(has_changed),
            event => writer.write_event(event)?,
        }
    }
}

/// Whether a format has both places for digits and bare letters. A date's has no such places,
/// except for the fraction of a second.
fn is_number_with_unit(format: &str) -> bool {
    let mut bare = String::new();
    let mut chars = format.chars();
    while let Some(c) = chars.next() {
        match c {
            '"' => _ = chars.find(|c| *c == '"'),
            '[' => _ = chars.find(|c| *c == ']'),
            '\\' | '_' | '*' => _ = chars.next(),
            ';' => break,
            _ => bare.push(c.to_ascii_lowercase()),
        }
    }
    let bare = bare.replace("general", "0").replace("e+", "");
    let before_fraction = bare.split("s.0").next().unwrap_or_default();
    before_fraction.contains(['0', '#', '?']) && bare.contains(|c: char| c.is_ascii_alphabetic())
}

fn plain_cells(from: &mut dyn BufRead, to: &mut dyn Write) -> anyhow::Result<()> {
    const TYPE: &str = "office:value-type";
    let (mut reader, mut writer) = (Reader::from_reader(from), Writer::new(to));
    reader.config_mut().expand_empty_elements = true;
    let (mut buffer, mut skipped) = (Vec::new(), Vec::new());
    // A cell with no type, which is held back until it is known whether it has text.
    let mut untyped: Option<BytesStart> = None;
    loop {
        buffer.clear();
        skipped.clear();
        match reader.read_event_into(&mut buffer)? {
            Event::Eof => return Ok(()),
            Event::Start(tag) if floats_over_cells(tag.name().0) => {
                reader.read_to_end_into(tag.name(), &mut skipped)?;
            }
            // A merged cell hides what this one held before.
            Event::Start(tag) if tag.name().0 == "table:covered-table-cell" => {
                reader.read_to_end_into(tag.name(), &mut skipped)?;
                let blank = with_only(&tag, "table:number-columns-repeated")?;
                writer.write_event(Event::Empty(blank))?;
            }
            Event::Start(tag)
                if tag.name().0 == "table:table-cell" && tag.try_get_attribute(TYPE)?.is_none() =>
            {
                untyped = Some(tag.into_owned());
            }
            Event::Text(_) if untyped.is_some() => {}
            event => {
                if let Some(mut cell) = untyped.take() {
                    if matches!(event, Event::Start(_)) {
                        cell.push_attribute((TYPE, "string"));
                    }
                    writer.write_event(Event::Start(cell))?;
                }
                writer.write_event(event)?;
            }
        }
    }
}

/// Pictures, shapes and comments.
fn floats_over_cells(element: &str) -> bool {
    element.starts_with("draw:") || element.starts_with("dr3d:") || element == "office:annotation"
}

/// The tag without its other attributes.
fn with_only(tag: &BytesStart, attribute: &str) -> anyhow::Result<BytesStart<'static>> {
    let mut bare = BytesStart::new(tag.name().0.to_owned());
    bare.extend_attributes(tag.try_get_attribute(attribute)?);
    Ok(bare)
}
