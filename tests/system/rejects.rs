use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldArray, FieldTable};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::{Load, Scene, assert_mentions};

fn with_headers<const N: usize>(headers: [(&str, AMQPValue); N]) -> BasicProperties {
    let mut table = FieldTable::default();
    for (name, value) in headers {
        table.insert(name.into(), value);
    }
    BasicProperties::default().with_headers(table)
}

fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}

#[tokio::test]
async fn a_dead_letter_keeps_its_body_and_the_properties_that_are_safe() {
    let scene = Scene::new().await;
    let properties = with_headers([
        ("trace", text("t1")),
        ("CC", FieldArray::from(vec![text(&scene.name)]).into()),
    ])
    .with_message_id("m1".into())
    .with_content_type("text/plain".into())
    .with_expiration("600000".into())
    .with_user_id("guest".into());
    scene
        .publish_raw(&scene.name, [(b"\xff{".to_vec(), properties)])
        .await;
    let worker = scene.worker().await;
    worker
        .reaches("messages_rejected_total{reason=\"malformed\"}", 1)
        .await;
    scene.drain([worker]).await;

    let [letter] = &scene.take(&scene.dead_queue()).await[..] else {
        panic!("one dead letter is due");
    };
    let properties = &letter.properties;
    assert_eq!(letter.data, b"\xff{");
    assert_eq!(properties.message_id(), &Some("m1".into()));
    assert_eq!(properties.content_type(), &Some("text/plain".into()));
    assert_eq!(properties.delivery_mode(), &Some(2));
    assert_eq!(
        (properties.expiration(), properties.user_id()),
        (&None, &None)
    );
    let headers = properties.headers().as_ref().unwrap();
    for name in [
        "trace",
        "x-reject-id",
        "x-reject-reason",
        "x-reject-detail",
        "x-reject-time",
    ] {
        assert!(headers.contains_key(name), "{name}");
    }
    assert!(!headers.contains_key("CC"));
}

#[tokio::test]
async fn headers_that_fill_a_frame_do_not_block_the_queue() {
    let scene = Scene::new().await;
    scene.declare_quorum(&scene.name, 20).await;
    // The first no longer fits once the broker adds its delivery count; the second, once we add ours.
    let filled = |bytes| {
        (
            b"bad".to_vec(),
            with_headers([("large", text(&"x".repeat(bytes)))]),
        )
    };
    scene
        .publish_raw(&scene.name, [131_030, 130_950].map(filled))
        .await;
    let channel = scene.channel().await;
    // Either may fail, for RabbitMQ 3.10 adds the count at once. It returns the message all the same.
    let _ = channel
        .basic_get(scene.name.as_str().into(), Default::default())
        .await;
    let _ = channel.close(200, "".into()).await;
    scene.reaches_depth(&scene.name, 2).await;
    scene.ingest([json!({"name": "a"})]).await;
    assert_eq!(scene.rejects().await.len(), 2);
    assert_eq!(scene.documents().await.len(), 1);
}

/// lapin sends nothing that it cannot read. So this relay turns the `~` of `#~` into 0xff, and
/// the byte array of a header that ends in `!` into a list.
async fn garbling_relay(listener: TcpListener, server_port: u16) {
    while let Ok((mut client, _)) = listener.accept().await {
        tokio::spawn(async move {
            let mut server = TcpStream::connect(("127.0.0.1", server_port))
                .await
                .unwrap();
            let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
                (client.split(), server.split());
            let garble = async {
                let mut previous = 0;
                while let Ok(byte) = from_client.read_u8().await {
                    let garbled = match &[previous, byte] {
                        b"#~" => 0xff,
                        b"!x" => b'A',
                        _ => byte,
                    };
                    let _ = to_server.write_u8(garbled).await;
                    previous = byte;
                }
            };
            tokio::select! { () = garble => {}, _ = tokio::io::copy(&mut from_server, &mut to_client) => {} }
        });
    }
}

#[tokio::test]
async fn binary_or_deeply_nested_properties_do_not_end_the_connection() {
    let mut scene = Scene::new().await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let producer = Scene::on_rabbit(format!("amqp://{}/", listener.local_addr().unwrap())).await;
    tokio::spawn(garbling_relay(listener, crate::support::shared_ports()[0]));
    scene.set("amqp.queue_type", "quorum");
    let worker = scene.worker().await;

    let nest = |inner: Vec<u8>, _| [b"A", &(inner.len() as u32).to_be_bytes()[..], &inner].concat();
    let nested = AMQPValue::ByteArray((0..100).fold(Vec::new(), nest).into());
    let properties =
        with_headers([("#~", text("x")), ("nested!", nested)]).with_correlation_id("#~".into());
    let bodies = [&br#"{"name": "a"}"#[..], b"bad"];
    producer
        .publish_raw(
            &scene.name,
            bodies.map(|body| (body.to_vec(), properties.clone())),
        )
        .await;
    worker.acks(2).await;
    assert_eq!(worker.metric("reconnects_total").await, 0);
    assert_eq!(scene.documents().await.len(), 1);
    let letters = scene.take(&scene.dead_queue()).await;
    assert_eq!(letters[0].properties.correlation_id(), &Some("#?".into()));
}

#[tokio::test]
async fn a_message_is_not_acked_until_its_dead_letter_is_confirmed() {
    let scene = Scene::new().await;
    let full = [
        ("x-max-length", 0.into()),
        ("x-overflow", text("reject-publish")),
    ];
    scene.declare(&scene.dead_queue(), &full).await;
    scene.publish([json!({"abbs": ["x"]})]).await;
    let load = Load::of(&scene, 20).await;
    let worker = scene.spawn(&["run"]);
    worker.acks(20).await;
    worker
        .turns_unready("dead letters: RabbitMQ did not take")
        .await;
    worker.kill().await;
    scene.reaches_depth(&scene.name, 1).await;

    scene.delete(&scene.dead_queue()).await;
    let worker = scene.worker().await;
    worker.acks(1).await;
    assert_mentions(&scene.rejects().await[0].1, &["invalid", "name"]);
    load.verify(&scene, worker).await;
}
